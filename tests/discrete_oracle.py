"""CDFs of discrete margins in mpmath, summed from their textbook probabilities."""

import mpmath as mp


def from_pmf(pmf, most=mp.inf):
    return lambda x: mp.mpf(1) if x >= most else mp.fsum(map(pmf, range(int(mp.floor(x)) + 1)))


def logistic(x):
    return 1 / (1 + mp.exp(-mp.mpf(x)))


def poisson(rate):
    return from_pmf(lambda k: mp.exp(-mp.mpf(rate)) * mp.mpf(rate) ** k / mp.factorial(k))


def binomial(n, logit):
    return from_pmf(
        lambda k: mp.binomial(n, k) * logistic(logit) ** k * logistic(-logit) ** (n - k), n
    )


def negative_binomial(r, logit):
    def pmf(k):
        ways = mp.rf(mp.mpf(r), k) / mp.factorial(k)
        return ways * logistic(logit) ** k * logistic(-logit) ** mp.mpf(r)

    return from_pmf(pmf)


def categorical(weights):
    return from_pmf(lambda k: mp.mpf(weights[k]) / mp.fsum(weights), len(weights) - 1)


def ordered_logistic(predictor, cutpoints):
    def cdf(x):
        if not 0 <= x < len(cutpoints):
            return mp.mpf(int(x >= 0))
        return logistic(mp.mpf(cutpoints[int(x)]) - predictor)

    return cdf


def zero_inflated(logit, base):
    return lambda x: logistic(logit) + logistic(-logit) * base(x) if x >= 0 else mp.mpf(0)


def hurdle(logit, base):
    return zero_inflated(logit, lambda x: (base(x) - base(0)) / (1 - base(0)))


def weibull(scale, shape, share=0):
    """With a cured share, the CDF at finite times."""
    return lambda x: (1 - mp.mpf(share)) * -mp.expm1(-((max(x, 0) / mp.mpf(scale)) ** shape))
