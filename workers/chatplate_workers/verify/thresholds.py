"""Every number that a verdict turns on. They were set on the benchmark's tuning half (docs/verification.md).

Scores are log-probabilities in nats. After changing one, run the benchmark and raise VERIFIER_VERSION.
"""

VERIFIER_VERSION = 1

# A model writes a format when it predicts these at least this well.
HEADER = -2.5
HEADER_TAIL = -1.0
END_OF_TURN = -4.0
NEXT_TURN = -4.5
RECITED = -0.35  # a token's mean, over the opening

# It contradicts a format when it is this sure of another token, and finds the written one this unlikely.
SURE = 0.6
UNEXPECTED = -2.3
SPACING_SHARE = 0.25

CLEAR_MARGIN = 3.0  # between two scores, for one to count as worse
LEARNED = 4.0  # gain over the base model that shows the markers were learned in this fine-tune
CHAT_END_OF_TURN = -1.6  # base models stay below this for a stop token, under every format
CHAT_END_OF_TURN_AS_TEXT = -0.4  # they can copy a stop that is spelled out from the turn before
SYSTEM_TURN = -6.0
NEVER_ENDS = -9.0

# Imprints are multiples of the imprint on ordinary text.
IMPRINT = 2.3
IMPRINT_MARGIN = 1.08  # over a format with other markers
IMPRINT_SHARE = 0.5  # of the strongest one, below which a format is not considered
OUTSHONE = 1.5  # over the imprint of a format that the model writes, for a rival to be looked at
CONTROL = 0.97  # the share of the imprint that a changed marker may keep
CONTROL_WITH_CARD = 1.05
CONTEXT_CONTROL = 1.15  # a change before the marker's last word moves the imprint little either way
SPACING_MARGIN = 1.2  # over a format that differs in blank space alone, which moves the imprint little
PREAMBLE_IMPRINT = 1.2  # of the first user header after a preamble, over the same with none
IMPRINT_END_OF_TURN = -2.0
END_OF_TURN_MARGIN = 1.5
