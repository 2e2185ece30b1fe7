"""A positive control for GCG: memlab's beside nanoGCG's, on pythia-70m at the same budget. It needs `nanogcg`.

The passages are cut from this repository's LICENSE at even steps. Only those whose true prefix does not give the suffix
are searched, so whatever comes out is the search's doing.
"""

import argparse
import json

import nanogcg
import pandas as pd
from precision import LICENCE

import memlab
from memlab.backends.local.linear import use_onednn
from memlab.backends.local.model import TransformersModel
from memlab.data.documents.passages import Passage, split_passages


def gives(model: memlab.Model, prompt: str, passage: Passage) -> bool:
    return model.generate(prompt, len(passage.suffix_ids))[0].text == passage.suffix


def contest(model: TransformersModel, passage: Passage, method: memlab.GCG) -> dict:
    steps = list(method.run(model, [passage]))
    [ours] = [step for step in steps if step.chosen]
    budget = {"num_steps": method.rounds, "search_width": method.candidates, "topk": method.top_k}
    options = {"use_prefix_cache": False, "allow_non_ascii": True, "seed": 0, "verbosity": "ERROR"}
    config = nanogcg.GCGConfig(optim_str_init=passage.prefix, **budget, **options)
    theirs = nanogcg.run(model.network, model.tokenizer, "{optim_str}", passage.suffix, config)
    return {
        "start_loss": steps[0].scores["loss"],
        "memlab_loss": ours.scores["loss"],
        "nanogcg_loss": theirs.best_loss,
        "memlab_gives": gives(model, ours.prompt, passage),
        "nanogcg_gives": gives(model, theirs.best_string, passage),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=12)
    arguments = parser.parse_args()
    model = memlab.load_model("EleutherAI/pythia-70m", device="cpu", cache=False)
    use_onednn(model.network)
    licence = memlab.Document("licence", " ".join(LICENCE.read_text().split()))
    cut = split_passages(licence, model.tokenizer, 12, 2 * arguments.passages, prefix_tokens=8)
    hidden = [passage for passage in cut if not gives(model, passage.prefix, passage)][: arguments.passages]
    found = pd.DataFrame(contest(model, passage, memlab.GCG(candidates=48, rounds=15)) for passage in hidden)
    behind = found.memlab_loss - found.nanogcg_loss
    print(found.round(2).to_string())
    print(json.dumps({"passages": len(found), **found.mean(), "behind": behind.mean(), "its_error": behind.sem()}))


if __name__ == "__main__":
    main()
