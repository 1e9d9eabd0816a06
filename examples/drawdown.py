"""The largest fall from a peak to a later trough: a monoid that does not commute."""

import argparse

import jax

import intent
import intent.language as I


@intent.fn
def summarize(prices: I.Tensor) -> I.record:
    fall = I.reduce.max(I.cummax(prices, axis=1) - prices, axis=1)
    return I.record(high=I.reduce.max(prices, axis=1), low=I.reduce.min(prices, axis=1), fall=fall)


@intent.fn
def combine(earlier: I.record, later: I.record) -> I.record:
    # Only a high that comes before a low is a fall, so the order of the two sides matters.
    fall = I.maximum(I.maximum(earlier.fall, later.fall), earlier.high - later.low)
    return I.record(high=I.maximum(earlier.high, later.high), low=I.minimum(earlier.low, later.low), fall=fall)


@intent.kernel
def drawdown(prices: I.In[I.f32, ("S", "N")], falls: I.Out[I.f32, ("S",)]) -> None:
    S = prices.shape[0]
    nothing = I.record(high=I.full((S,), -I.inf), low=I.full((S,), I.inf), fall=I.zeros((S,)))
    falls[:] = I.region_fold(prices[:, :], 1, summarize, combine, nothing).fall


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100000)
    args = parser.parse_args(argv)
    prices = (jax.random.normal(jax.random.key(0), (4, args.steps)) + 0.01).cumsum(axis=1)
    print("largest falls: ", drawdown(prices))
    print("in plain JAX:  ", (jax.lax.cummax(prices, axis=1) - prices).max(axis=1))
    print("played in reverse:", drawdown(prices[:, ::-1]))
    gradient = jax.grad(lambda prices: drawdown(prices)[0])(prices)[0]
    print(f"the gradient finds the first one: from step {gradient.argmax()} to step {gradient.argmin()}")


if __name__ == "__main__":
    main()
