# The site's sidebar. Entries are patterns from the repository's root, and a page stands where it first matches.
- nbs/index.ipynb
- section: Tutorials
  contents:
    - nbs/tutorials/scan_your_work.ipynb
    - nbs/tutorials/audit_your_text.ipynb
    - nbs/tutorials/audit_your_table.ipynb
    - nbs/tutorials/audit_your_benchmark.ipynb
    - nbs/tutorials/audit_your_fine_tune.ipynb
    - nbs/tutorials/fix_a_leak.ipynb
    - nbs/tutorials/check_an_unlearning.ipynb
    - nbs/tutorials/*.ipynb
- section: The papers
  contents: [nbs/reproduction.ipynb, nbs/experiments/main_results.ipynb, nbs/experiments/*.ipynb]
- section: Manual
  contents:
    - docs/reports.md
    - docs/controls.md
    - docs/glossary.md
    - docs/scan.md
    - docs/methods.md
    - docs/table-tests.md
    - docs/datasets.md
    - docs/leaks.md
    - docs/exploring.md
    - docs/lab.md
    - docs/backends.md
    - docs/formats.md
    - docs/responsible-use.md
- section: Evidence
  contents:
    - docs/results.md
    - docs/speed.md
    - docs/other-tools.md
    - docs/figures.md
    - figures/README.md
- section: Development
  contents:
    - docs/extending.md
    - docs/contributing.md
    - docs/*.md
- section: Library
  contents:
    - section: Data
      contents: [nbs/lib/data/documents/passages.ipynb, nbs/lib/data/documents/reader.ipynb, nbs/lib/data/**/*.ipynb]
    - section: Backends
      contents: [nbs/lib/backends/protocol.ipynb, nbs/lib/backends/loading.ipynb, nbs/lib/backends/**/*.ipynb]
    - section: Text methods
      contents:
        - nbs/lib/methods/*.ipynb
        - nbs/lib/methods/text/method.ipynb
        - nbs/lib/methods/text/prefix.ipynb
        - nbs/lib/methods/text/initial.ipynb
        - nbs/lib/methods/text/search.ipynb
        - nbs/lib/methods/text/*.ipynb
    - section: Table methods
      contents:
        - nbs/lib/methods/table/lookup.ipynb
        - nbs/lib/methods/table/few_shot.ipynb
        - nbs/lib/methods/table/ccs_probe.ipynb
        - nbs/lib/methods/table/ccs.ipynb
        - nbs/lib/methods/table/*.ipynb
    - section: Methods for whole works
      contents: [nbs/lib/methods/works/method.ipynb, nbs/lib/methods/works/*.ipynb]
    - section: Methods for records
      contents: [nbs/lib/methods/records/method.ipynb, nbs/lib/methods/records/*.ipynb]
    - section: Scoring
      contents: [nbs/lib/scoring/overlap.ipynb, nbs/lib/scoring/scorer.ipynb, nbs/lib/scoring/*.ipynb]
    - section: Verdicts
      contents: [nbs/lib/verdicts/statistics.ipynb, nbs/lib/verdicts/rule.ipynb, nbs/lib/verdicts/*.ipynb]
    - section: Runs and reports
      contents: [nbs/lib/runs/*.ipynb, nbs/lib/report/run.ipynb, nbs/lib/report/**/*.ipynb]
    - section: Audits
      contents: [nbs/lib/audit/driver.ipynb, nbs/lib/audit/kind.ipynb, nbs/lib/audit/*.ipynb]
    - section: The lab
      contents: [nbs/lib/lab/planting.ipynb, nbs/lib/lab/*.ipynb, nbs/lib/lab/attacker/reward.ipynb, nbs/lib/lab/*/*.ipynb]
    - section: Reproducing the papers
      contents: [nbs/lib/papers/*.ipynb, nbs/lib/papers/*/*.ipynb]
    - section: The command line
      contents: [nbs/lib/cli/main.ipynb, nbs/lib/cli/*.ipynb]
    - section: Core
      contents: [nbs/lib/**/*.ipynb]
