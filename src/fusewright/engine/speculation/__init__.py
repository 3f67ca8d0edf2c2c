"""Speculative decoding: a step also runs a *draft*, a guess at the tokens that follow.

The step gives logits after the last token and after each token of the draft. The request's sampler
then chooses from them in turn, exactly as it would from separate steps and with the same random
numbers, and stops at the first choice that is not the draft's. With the draft `b c d` after `a`:

    logits after   a   b   c   d
    choice         b   c   x        the reply gains `b c x`, and the state of `d` is taken back

So a draft never decides a token. It only decides how many a step yields, and nothing in this
package can make a reply wrong. A draft model draws with the reply's own random numbers, and so
tends to sample the same token.
"""
