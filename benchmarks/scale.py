"""Large stores: build time and memory, many sources, many shards, long offsets, and downloads from S3.

    python benchmarks/scale.py FOLDER [PART...]

The parts are build, sources, shards, offsets and s3; by default all run, each in a fresh process, and each prints a
line of JSON. FOLDER takes about 1 GB. `s3` needs SeaweedFS's `weed` on the PATH and starts it on loopback. All data is
synthetic; `prepare` writes it without measuring anything.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil

import batchloom

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from cluster_support import first_document_padded, s3_behind_relay, write_documents
from support import SMOLLM2, token_source, write_recipe

OPEN_FILES = 1024


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    return function(*arguments, **keywords), round(time.perf_counter() - start, 2)


def prose(folder, megabytes):
    """Return a file of documents of about 2 KB, whose made-up words have Zipf's frequencies."""
    path = folder / f"prose-{megabytes}.jsonl"
    if not path.exists():
        random = np.random.default_rng(0)
        syllables = [
            first + vowel + last for first in "bdfghklmnprstvw" for vowel in "aeiou" for last in ("", "n", "s")
        ]
        words = np.array(
            ["".join(random.choice(syllables, size)) for size in np.sort(random.integers(1, 4, 50_000))], object
        )
        chances = np.cumsum(1 / np.arange(1, len(words) + 1))
        with open(path, "w") as file:
            while file.tell() < megabytes * 10**6:
                chosen = words[chances.searchsorted(random.random(random.integers(20, 900)) * chances[-1])]
                file.write(f'{{"text": "{" ".join(chosen)}."}}\n')
    return path


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def prepare(folder, options):
    return {"files": [prose(folder, options.megabytes * times).name for times in (1, 10)]}


def build(folder, options):
    """The whole command, with two workers. Memory is the sum of the resident sets, sampled ten times a second."""
    results = {}
    for times in (1, 10):
        source = {"kind": "text", "path": prose(folder, options.megabytes * times)}
        recipe = write_recipe(fresh(folder / "build"), tokenizer=options.tokenizer, sources={"text": source})
        start, peak = time.perf_counter(), 0
        with psutil.Popen(
            [sys.executable, "-m", "batchloom", "build", recipe, "--workers", "2", "--json"], stdout=-1
        ) as run:
            while run.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(process.memory_info().rss for process in (run, *run.children(recursive=True))))
                time.sleep(0.1)
            seconds, summary = time.perf_counter() - start, json.load(run.stdout)
        results[f"{options.megabytes * times} MB"] = {
            "seconds": round(seconds, 1),
            "tokens": summary["sources"]["text"]["tokens"],
            "peak_mib": peak >> 20,
        }
    return results


def read_back(loader, texts):
    """Go through an epoch, compare every document with what was written, and return how many there were."""
    unseen = {(name, index) for name in texts for index in range(len(texts[name]))}
    total = len(unseen)
    for batch in loader:
        rows = batch.input_ids.numpy()
        for item in batch.samples:
            ids = rows[item.row, item.column : item.column + item.length]
            unseen.remove((item.source, item.index))
            assert ids[ids < 256].astype(np.uint8).tobytes().decode() == texts[item.source][item.index]
    assert not unseen
    return total


def many(folder, counts, **source):
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    texts = {
        f"s{number}": write_documents(folder / f"s{number}.jsonl", count, shortest=190, longest=200, seed=number)
        for number, count in enumerate(counts)
    }
    recipe = write_recipe(folder, sources={name: {"kind": "text", "path": f"{name}.jsonl"} | source for name in texts})
    results = {"sources": len(texts), "open_files_limit": OPEN_FILES}
    results["build_seconds"] = timed(batchloom.build, recipe, workers=2)[1]
    results["shards"] = len(list(folder.rglob("*.shard")))
    results["unchanged_build_seconds"] = timed(batchloom.build, recipe)[1]
    results["verify_seconds"] = timed(batchloom.verify, recipe)[1]
    loader_class = batchloom.Loader  # Imports torch, which is not what is measured.
    results["first_batch_seconds"] = timed(lambda: next(iter(loader_class(recipe))))[1]
    loader = loader_class(recipe, workers=2)
    results["documents_checked"] = read_back(loader, texts)
    return results | {
        "open_files_after": psutil.Process().num_fds(),
        "state_bytes": len(json.dumps(loader.state_dict())),
    }


def sources(folder, options):
    return many(fresh(folder / "sources"), [50] * options.sources)


def shards(folder, options):
    return many(fresh(folder / "shards"), [10 * options.shards], shard_bytes=2060)


def offsets(folder, options):
    """One sparse shard whose first document has 2^32 zeros in front, read by the ordinary loader."""
    folder = fresh(folder / "offsets")
    source, documents = token_source(folder, "a", [500] * 1000)
    recipe = write_recipe(folder, sources={"a": source | {"overflow": "drop"}})
    with first_document_padded(2**32):
        tokens = batchloom.build(recipe, workers=1).sources["a"].tokens
    got = {
        item.index: batch.input_ids[item.row, item.column : item.column + item.length].tolist()
        for batch in batchloom.Loader(recipe)
        for item in batch.samples
    }
    assert got == dict(islice(enumerate(documents), 1, None))
    shard = next(folder.rglob("*.shard")).stat()
    return {
        "tokens": tokens,
        "documents_checked": len(got),
        "shard_bytes": shard.st_size,
        "bytes_on_disk": 512 * shard.st_blocks,
    }


def rank_in_step(recipe, rank, world_size, barrier):
    for _ in batchloom.Loader(recipe, rank=rank, world_size=world_size, workers=1):
        barrier.wait(600)


def cache_on_disk(cache, processes):
    """Count the copies, and evicted ones that are still mapped and so still take their space."""
    sizes = {}
    for path in cache.glob("*.copy*"):
        with suppress(FileNotFoundError):
            sizes[path.name.split(".")[0]] = path.stat().st_size
    for process in processes:
        with suppress(OSError):
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                if line.endswith(".copy (deleted)"):
                    start, stop = (int(address, 16) for address in line.split()[0].split("-"))
                    sizes[Path(line.split()[-2]).stem] = stop - start
    return sum(sizes.values())


def s3(folder, options):
    """One epoch with a cache a quarter of the store. Ranks are processes in step; a relay counts the bytes."""
    source = {"kind": "text", "path": prose(folder, options.megabytes), "shard_bytes": options.megabytes * 10**4}
    folder, context = fresh(folder / "s3"), multiprocessing.get_context("spawn")
    common = {"sources": {"text": source}, "store": "s3://test/store"}
    with s3_behind_relay(folder / "server") as (server, relay):
        built = batchloom.build(write_recipe(folder, **common, cache={"path": "building"}), workers=1)
        sizes = {name: file["size"] for name, file in server.client().find("test/store", detail=True).items()}
        size, count = sum(sizes.values()), sum(name.endswith(".shard") for name in sizes)
        # The documented rule: a cache of three groups, and a window no larger than a group.
        group = count // 4 // 3
        window = group * built.sources["text"].samples // count
        results = {"store_bytes": size, "shards": count, "shuffle_shards": group, "window": window}
        for ranks in (1, 4):
            cache, batch = (
                folder / f"cache-{ranks}",
                {"rows": 8, "length": 2048, "shuffle_shards": group, "window": window},
            )
            recipe = write_recipe(folder, **common, batch=batch, cache={"path": cache, "size": size // 4})
            barrier, relay.downloaded, peak = context.Barrier(ranks), 0, 0
            processes = [
                context.Process(target=rank_in_step, args=(recipe, rank, ranks, barrier)) for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            while any(process.is_alive() for process in processes):
                peak = max(peak, cache_on_disk(cache, processes))
                time.sleep(0.05)
            assert not any(process.exitcode for process in processes)
            results[f"{ranks} rank(s)"] = {
                "downloaded": round(relay.downloaded / size, 3),
                "peak_cache": round(peak / size, 3),
            }

        for where in ("s3://test/store", "local"):
            recipe = write_recipe(folder, **common | {"store": where}, batch=batch, cache={"path": "whole"})
            batchloom.build(recipe, workers=1)
            loader = batchloom.Loader(recipe)
            slots = sum(made.input_ids.numel() for made in loader)
            start = time.process_time()
            for _ in loader:
                pass
            tokens = loader.counts("text").tokens
            results[where] = {
                "million_tokens_a_cpu_second": round(tokens / (time.process_time() - start) / 1e6),
                "fill": round(tokens / slots, 4),
            }
    return results


PARTS = {part.__name__: part for part in (build, sources, shards, offsets, s3, prepare)}


def measure(part, options):
    print(json.dumps({part: PARTS[part](options.folder, options)}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("parts", nargs="*", default=list(PARTS)[:-1])
    parser.add_argument("--megabytes", type=int, default=40, help="the size of the corpus at 1x")
    parser.add_argument("--tokenizer", default=SMOLLM2, help="for the part `build`")
    parser.add_argument("--sources", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=5000)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(part, options))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The part {part} failed.")


if __name__ == "__main__":
    main()
