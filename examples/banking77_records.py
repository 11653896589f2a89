"""Turn BANKING77's tables into decision records that each offer the true intent and three others."""

import argparse
import csv
import json
import random
from pathlib import Path

OPTIONS = 4


def convert(table: Path, out: Path) -> None:
    with table.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"].replace("_", " ").lower()) for row in csv.DictReader(file)]
    intents, chooser = {intent for _, intent in rows}, random.Random(0)
    with out.open("w", encoding="utf-8") as file:
        for number, (text, intent) in enumerate(rows):
            options = [intent, *chooser.sample(sorted(intents - {intent}), OPTIONS - 1)]
            chooser.shuffle(options)
            question = {
                "type": "choice",
                "instructions": "What is this message about?",
                "criteria": dict.fromkeys(options),
                "label": intent,
            }
            meta = {"id": f"{table.stem}-{number}", "source": "banking77"}
            print(json.dumps({"state": text, "questions": {"intent": question}, "_meta": meta}), file=file)
    print(f"Wrote {len(rows):,} records to {out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="the folder with train.csv and test.csv")
    parser.add_argument("out", type=Path, help="the folder for train.jsonl and test.jsonl")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        convert(arguments.tables / f"{split}.csv", arguments.out / f"{split}.jsonl")
