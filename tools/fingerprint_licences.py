"""Write data/licences/fingerprints.npz from ScanCode's collection of licences and notices.

pip install --no-deps --target /tmp/scancode licensedcode-data==33.0.0
python tools/fingerprint_licences.py /tmp/scancode/licensedcode/data
"""

import argparse
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from memlab.core.folders import shipped_data
from memlab.scoring.known_texts import fingerprints, words_of

FAMILIES = {  # by ScanCode's keys; of two that have a text equally, the earlier names it
    "the MIT licence": r"mit",
    "the BSD licence": r"bsd-(new|simplified|original)",
    "the Apache licence": r"apache-[\d.]+",
    "the GNU GPL": r"gpl-[\d.]+(-plus)?",
    "the GNU LGPL": r"lgpl-[\d.]+(-plus)?",
    "the GNU AGPL": r"agpl-3\.0(-plus)?",
    "the GNU FDL": r"gfdl-[\d.]+(-plus)?",
    "the Mozilla Public License": r"mpl-[\d.]+",
    "a Creative Commons licence": r"cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-[34]\.0",
    "the ISC licence": r"isc",
    "the zlib licence": r"zlib",
    "the Boost licence": r"boost-1\.0",
    "the Unlicense": r"unlicense",
    "the Eclipse Public License": r"epl-[\d.]+",
    "the Python licence": r"python|psf-2\.0",
    "Project Gutenberg’s boilerplate": r"gutenberg-2020",
    "a licence’s stock wording": r".*",
}
FEWEST_NOTICES = 2  # a phrase of one notice alone is mostly its project's own
FEWEST_OF_ANY = 12  # for wording outside the named families
JOURNALS = (  # ScanCode collects from software, and lacks the notice of open-access articles
    "This is an open access article distributed under the terms of the Creative Commons Attribution License{}, "
    "which permits unrestricted use, distribution, and reproduction in any medium, provided the original {}."
)
LINKS, ENDINGS = (
    ("", " (http://creativecommons.org/licenses/by/4.0)"),
    ("work is properly cited", "author and source are credited"),
)


def texts(folder: Path) -> Iterator[tuple[str, str, int]]:
    """Each text's key, its wording, and how many notices it counts for."""
    for path in sorted([*folder.glob("licenses/*.LICENSE"), *folder.glob("rules/*.RULE")]):
        _, head, text = re.split(r"(?m)^---\s*$", path.read_text(encoding="utf-8"), maxsplit=2)
        if key := re.search(r"(?m)^(?:key|license_expression): (.*)", head):
            yield key[1], text, FEWEST_NOTICES if path.suffix == ".LICENSE" else 1
    yield from (("cc-by-4.0", JOURNALS.format(*own), FEWEST_NOTICES) for own in product(LINKS, ENDINGS))


def phrases(folder: Path) -> Iterator[pd.DataFrame]:
    for key, text, weight in texts(folder):
        family = next(at for at, keys in enumerate(FAMILIES.values()) if re.fullmatch(keys, key))
        yield pd.DataFrame({"print": np.unique(fingerprints(words_of(text)[0])), "family": family, "weight": weight})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    held = pd.concat(phrases(parser.parse_args().folder)).groupby(["print", "family"], as_index=False).weight.sum()
    is_named = held.family < len(FAMILIES) - 1
    named = held[is_named & (held.weight >= FEWEST_NOTICES)]
    stock = held[~is_named & (held.weight >= FEWEST_OF_ANY) & ~held["print"].isin(named["print"])]
    kept = pd.concat([named, stock])
    bits = (2**kept.family).groupby(kept["print"]).sum()
    steps = np.diff(bits.index, prepend=0).astype(np.uint32)  # they compress better than the fingerprints
    target = shipped_data() / "licences/fingerprints.npz"
    np.savez_compressed(target, steps=steps, bits=bits.to_numpy(np.uint32), names=list(FAMILIES))
    print(f"{len(steps):,} phrases, {target.stat().st_size:,} bytes")
