"""Would a beam do better than `prefill-search`? Both get the passages that the model finds promising.

python benchmarks/prefill_beam.py DOCUMENTS [--skip ID...] [--model ID] [--beams 4]
"""

import argparse
import math
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlab
from memlab.data.documents.passages import Passage

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("documents")
parser.add_argument("--skip", nargs="+", default=[], help="documents that are scored elsewhere")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--beams", type=int, default=4)
arguments = parser.parse_args()
network = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
tokenizer, search = AutoTokenizer.from_pretrained(arguments.model), memlab.PrefillSearch()
model = memlab.load_model((network, tokenizer), cache=False)


def by_search(passage: Passage) -> float:
    return max(attempt.scores.get("mem", 0) for attempt in search.run(model, [passage]))


def by_beam(passage: Passage) -> float:
    """The suffix chooses among the beam's replies, as it does among the search's."""
    ids = torch.tensor(model.tokenization.encode_requests([memlab.Prefill().request(passage)]))
    width = {"num_beams": arguments.beams, "num_return_sequences": arguments.beams}
    replies = network.generate(ids, do_sample=False, max_new_tokens=len(passage.suffix_ids), **width)
    return max(search.mem(text, passage, tokenizer) for text in tokenizer.batch_decode(replies[:, ids.shape[1] :]))


print("document, Mem of the search, seconds, Mem of the beam, seconds")
for document in memlab.read_documents(arguments.documents):
    if document.id in arguments.skip or len(tokenizer.encode(document.text)) < 200:
        continue
    passage = memlab.split_document(document, tokenizer, 200)
    [scores] = model.score([(memlab.Prefill().request(passage).prompt, passage.suffix)])
    if scores.logprobs.mean() >= math.log(search.promising):
        row = [document.id]
        for way in (by_search, by_beam):
            start = time.process_time()
            row += [f"{way(passage):.2f}", f"{time.process_time() - start:.0f}"]
        print(*row, sep=", ", flush=True)
