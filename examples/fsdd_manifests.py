"""Write train.jsonl and test.jsonl in a clone of the Free Spoken Digit Dataset. Takes 0 to 4 are its test split."""

import argparse
import json
from pathlib import Path

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds recordings/")
    folder = parser.parse_args().folder
    lines: dict[str, list[str]] = {"train": [], "test": []}
    for path in sorted(folder.glob("recordings/*.wav")):
        digit, speaker, take = path.stem.split("_")
        record = {"audio_filepath": f"recordings/{path.name}", "text": DIGITS[int(digit)], "speaker": speaker}
        lines["test" if int(take) < 5 else "train"].append(json.dumps(record) + "\n")
    if not lines["train"]:
        parser.error(f"{folder} has no recordings/*.wav. Give the folder of the dataset's clone.")
    for split, records in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(records))
        print(f"{folder / split}.jsonl: {len(records)} clips")


if __name__ == "__main__":
    main()
