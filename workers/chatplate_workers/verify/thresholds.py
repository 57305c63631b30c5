"""Every number that a verdict turns on. They were set on the benchmark's tuning half (docs/verification.md).

Scores are log-probabilities in nats. After changing one, run the benchmark and raise VERIFIER_VERSION.
"""

VERIFIER_VERSION = 1

# A model writes a format when it predicts these at least this well.
HEADER = -4.0
CERTAIN_HEADER = -1.5  # below this, dictation looks for a better one
HEADER_TAIL = -1.0
END_OF_TURN = -4.0
NEXT_TURN = -4.5
WEAK_MODEL_ALLOWANCE = 1.2  # on the header, when the base model is known
RECITED = -0.35  # a token's mean, over the opening

# It contradicts a format when it is this sure of another token, and finds the written one this unlikely.
SURE = 0.6
UNEXPECTED = -2.3
SPACING_SHARE = 0.25

CLEAR_MARGIN = 3.0  # between two scores, for one to count as worse
LEARNED = 4.0  # gain over the base model that shows the markers were learned in this fine-tune
CHAT_END_OF_TURN = -1.6  # base models stay below this for a stop token, under every format
CHAT_END_OF_TURN_AS_TEXT = -0.4  # they can copy a stop that is spelled out from the turn before
SYSTEM_TURN = -9.0
NEVER_ENDS = -9.0

# Imprints are multiples of the imprint on ordinary text.
IMPRINT = 3.2
DICTATED_IMPRINT = 1.8
WORD_IMPRINT = 1.8  # of the word in the reply's header
USER_WORD_IMPRINT = 1.5
IMPRINT_MARGIN = 1.08  # over a format with other markers
OUTSHONE = 1.5  # over the imprint of a format that the model writes, for a rival to be looked at
NEAR_LEAD = 1.15  # how far a format may trail the leader, and how far a card can lift it
PREAMBLE_IMPRINT = 1.45  # of the first user header after a preamble, over the same with none
IMPRINT_END_OF_TURN = -2.0
END_OF_TURN_MARGIN = 1.5

# The share of a format's imprint that a control may have. Another word in the reply's header must weaken it.
# Other changes move it less, in either direction, so they need only not strengthen it much.
WORD_CONTROL = 0.97
OTHER_CONTROL = 1.1
USER_CONTROL = 1.2
USER_CONTROL_WITH_CARD = 1.45
USER_FRAME_CONTROL = 1.3
