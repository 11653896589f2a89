"""Make the benchmark's corpus: about 80 MB of documentation, source code and translated manuals, as JSON lines.

    mkdir debs && cd debs
    apt-get download linux-doc-6.1 python3.11-doc debian-handbook golang-1.19-src manpages-{de,fr,ja,ru,zh}
    cd .. && python benchmarks/tokenizers/corpus.py debs corpus.jsonl

The names are those of Debian 12. A document is a file; each package gives a seeded sample, up to its share.
"""

import argparse
import gzip
import io
import json
import random
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path

# For each package: the files to take, and at most how many megabytes.
SHARES = {
    "linux-doc": ((".rst.txt",), 22),
    "python3": ((".rst.txt",), 11),
    "debian-handbook": ((".html",), 12),
    "golang": ((".go",), 17),
    "manpages": ((".gz",), 3.6),
}


def documents(package: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    archive = subprocess.run(["dpkg-deb", "--fsys-tarfile", package], check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            if member.name.endswith(suffixes) and member.isfile() and (file := members.extractfile(member)):
                data = gzip.decompress(file.read()) if member.name.endswith(".gz") else file.read()
                if data:
                    yield data.decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("debs", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    generator, corpus = random.Random(0), []
    for prefix, (suffixes, megabytes) in SHARES.items():
        for package in sorted(arguments.debs.glob(f"{prefix}*.deb")):
            texts, size = sorted(set(documents(package, suffixes))), 0
            generator.shuffle(texts)
            while texts and size < megabytes * 1e6:
                corpus.append(texts.pop())
                size += len(corpus[-1].encode())
            print(f"{package.name}: {size / 1e6:.1f} MB")
    generator.shuffle(corpus)
    with open(arguments.out, "w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in corpus)


if __name__ == "__main__":
    main()
