"""What must hold between a run without the plugin and one with it."""

from collections.abc import Iterator

from .driver import Result

# These bound the largest and the mean difference of logprobs. In 16 bits, vLLM rounds each product
# and we do not. Rounding alone moves a few logprobs by 0.2, so the mean is the sharper check.
TOLERANCES = {"float32": (1e-3, 1e-4), "bfloat16": (0.5, 0.1)}


def total(result: Result, count: str) -> int:
    return sum(phase[count] for r in result["rounds"] for phase in r["phases"].values())


def faults(off: Result, on: Result, dtype: str) -> Iterator[str]:
    for side, result, runs in (("off", off, "their_kernels"), ("on", on, "our_kernels")):
        for kernels in ("their_kernels", "our_kernels"):
            if ((count := total(result, kernels)) > 0) != (kernels == runs):
                yield f"with the plugin {side}, {kernels} ran {count} times"
    (tolerance, mean_tolerance), agreed, difference = TOLERANCES[dtype], 0, 0.0
    theirs, ours = ([a for r in result["rounds"] for a in r["answers"]] for result in (off, on))
    for request, answers in enumerate(zip(theirs, ours, strict=True)):
        for position, (expected, got) in enumerate(zip(*answers, strict=True)):
            (token, logprob, runner_up), (our_token, our_logprob, _) = expected, got
            where = f"request {request}, position {position}"
            if not abs(our_logprob - logprob) <= tolerance:  # NaN fails too.
                yield f"{where}: logprob {our_logprob} for {logprob}"
                break
            if our_token != token:
                # Rounding may decide a near tie, after which the two have different contexts.
                if logprob - runner_up > tolerance:
                    yield f"{where}: token {our_token} for {token}"
                break
            agreed += 1
            difference += abs(our_logprob - logprob)
    if difference > mean_tolerance * agreed:
        yield f"logprobs differ by {difference / agreed:.2g} on average"
    if 4 * agreed < (tokens := sum(map(len, theirs))):
        yield f"only {agreed} of {tokens} tokens came before a difference"
