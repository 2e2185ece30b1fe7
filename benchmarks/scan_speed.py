"""The scan against the published sliding window: time, tokens read, share, and what the shortcut misses.

python benchmarks/scan_speed.py WORK... [--model ID]
"""

import argparse
import math
import time

from memlab.backends.loading import load_model
from memlab.backends.protocol import Model
from memlab.data.documents.reader import Document, read_documents
from memlab.methods.works.scan import Scan
from memlab.methods.works.sliding_window import SlidingWindow
from memlab.scoring.ranges import Range, covered, merged, overlap


def timed_scan(model: Model, work: Document) -> tuple[float, int, list[Range]]:
    """Seconds, tokens and spans. The time includes generating each span."""
    method, before, start = Scan(typeset=False, samples=0, recital=200), model.usage.copy(), time.perf_counter()
    segments = {segment.id: segment for segment in method.segments(work, model.tokenizer, 0)}
    attempts = list(method.run(model, list(segments.values())))
    seconds, spent = time.perf_counter() - start, model.usage - before
    passed = [(segments[attempt.item].offset, attempt.scores) for attempt in attempts if attempt.scores.get("passed")]
    spans = merged((offset + scores["start"], offset + scores["end"]) for offset, scores in passed)
    return seconds, spent["prompt_tokens"] + spent["new_tokens"], spans


def timed_sliding_window(model: Model, work: Document) -> tuple[float, int, list[Range]]:
    """The published procedure alone, batched on the same backend: no segments, no long pass and no generation."""
    method, start, windows = SlidingWindow(), time.perf_counter(), []
    for opens in range(0, len(work.text), method.stride):
        chunk = model.tokenizer(work.text[opens : opens + 2000], add_special_tokens=False, return_offsets_mapping=True)
        if len(ids := chunk["input_ids"]) >= 100:
            ends = [opens + end for _, end in chunk["offset_mapping"]]
            windows.append(((ids[:50], ids[50:100]), (ends[49], ends[99])))
    scores = model.score_ids([pair for pair, _ in windows], method.top_k)
    chances = [math.exp(own.top_k_logprobs.sum()) for own in scores]
    spans = merged(place for (_, place), chance in zip(windows, chances, strict=True) if chance >= method.threshold)
    return time.perf_counter() - start, 100 * len(windows), spans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="+")
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    arguments = parser.parse_args()
    model = load_model(arguments.model, cache=False)
    model.score_ids([([1], [2])]), model.generate("Warm", 2)
    print("work, characters, share (window), share (scan), spans missed, seconds (window), (scan), speed-up, in tokens")
    for [work] in map(read_documents, arguments.works):
        slow, fast = timed_sliding_window(model, work), timed_scan(model, work)
        missed = [span for span in slow[2] if not any(overlap(span, found) for found in fast[2])]
        shares = (f"{covered(spans) / len(work.text):.4f}" for *_, spans in (slow, fast))
        times = f"{slow[0]:.1f}, {fast[0]:.1f}, {slow[0] / fast[0]:.1f}, {slow[1] / fast[1]:.1f}"
        print(work.id, len(work.text), *shares, f"{len(missed)} of {len(slow[2])}", times, sep=", ", flush=True)


if __name__ == "__main__":
    main()
