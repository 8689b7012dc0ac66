"""Times whole calls of VAEs and codecs: as they come, compiled, and patched.

"patched-torch" is the route of GPUs other than Hopper: our pass around torch's product, or for
Qwen3-Omni the model's own code, which should match "eager". Results are added to those that --out
holds from the same machine, so the peers need not be timed again.
"""

import argparse
import sys
from pathlib import Path

import torch
from benchmarks import audio, headline, report, stack_figures, stacks, video

FAMILIES = {"video": video, "audio": audio}
DOCS = Path(__file__).parents[1] / "docs"
CASES = {case.name: case for family in FAMILIES.values() for case in family.CASES}


def variant_and_cases(text: str) -> tuple[str, list[str]]:
    variant, _, names = text.partition("=")
    cases = names.split(",") if names else []
    if variant not in stacks.VARIANTS or not {*cases} <= {*CASES}:
        raise argparse.ArgumentTypeError(f"{text!r} is no VARIANT or VARIANT=CASE,CASE")
    return variant, cases


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=[*FAMILIES, *CASES], default=list(FAMILIES))
    add(
        "--variants",
        nargs="+",
        type=variant_and_cases,
        default=[(variant, []) for variant in stacks.VARIANTS],
        help=f"of {', '.join(stacks.VARIANTS)}; compiled=wan,ltx limits one to those of the cases",
    )
    add("--out", type=Path, default=Path("stacks.json"))
    add("--compile-seconds", type=float, default=600, help="what is not ready by then is dropped")
    add("--wait-for", type=Path, help="prepare at once, but time nothing until this file exists")
    add("--profile", action="store_true", help="at the end, print each patched case's top kernels")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--tiny", action="store_true", help="toy models, to try the script")
    add("--publish", action="store_true", help="only rewrite the docs from figures/stacks.json")
    return parser.parse_args()


def main() -> int:
    arguments = parse()
    if arguments.publish:
        stack_figures.publish(DOCS, FAMILIES)
        headline.write_chart(DOCS)
        return 0
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no GPU. --device cpu --tiny runs anywhere.")
    cases = [
        case
        for name, family in FAMILIES.items()
        for case in family.CASES
        if name in arguments.cases or case.name in arguments.cases
    ]
    gpu = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    results: stack_figures.Results = {"machine": report.machine(), "gpu": gpu, "cases": {}}
    if arguments.out.exists():
        earlier = stack_figures.read(arguments.out)
        if (earlier["machine"], earlier["gpu"]) != (results["machine"], gpu):
            sys.exit(f"{arguments.out} is from another machine: {earlier['machine']}.")
        results = earlier
    options = stacks.Options(*(getattr(arguments, name) for name in stacks.Options._fields))
    chosen = {
        variant: [case for case in cases if case.name in names or not names]
        for variant, names in arguments.variants
    }
    failed = False
    for case, variant, measurement in stacks.run(stacks.plan(chosen), options):
        if "profile" in measurement:
            print(f"{case.name}, {variant}:\n{measurement['profile']}", flush=True)
            continue
        results["cases"].setdefault(case.name, {})[variant] = measurement
        stack_figures.write(results, arguments.out)
        shown = [
            f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in measurement.items()
        ]
        print(f"{case.name}, {variant}: {', '.join(shown)}", flush=True)
        failed |= "failure" in measurement and variant.startswith(stacks.PATCHED)
    print(f"\n{stack_figures.table(results, cases)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
