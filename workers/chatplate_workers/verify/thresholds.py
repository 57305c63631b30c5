"""Every number that a verdict turns on. They were set on the benchmark's tuning half (docs/verification.md).

Scores are log-probabilities in nats. After changing one, run the benchmark and raise VERIFIER_VERSION.
"""

VERIFIER_VERSION = 3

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
TAUGHT_END_OF_TURN = -5.0  # too low to stop, but a sign of training where the base is far lower still
CHAT_END_OF_TURN_AS_TEXT = -0.4  # they can copy a stop that is spelled out from the turn before
# With no base: a model that ends its turn this surely in another format, and this much better than in the one that
# it writes, as a ratio of log-probabilities and as their difference, was likely tuned again.
RETUNED_END_OF_TURN, RETUNED_RATIO, RETUNED_MARGIN = -0.2, 0.6, 0.03
SYSTEM_TURN = -9.0
NEVER_ENDS = -9.0

# Imprints are multiples of the imprint on ordinary text.
IMPRINT = 3.2
DICTATED_IMPRINT = 1.8
WRITTEN_IMPRINT_MARGIN = 1.3  # between two formats that the model writes
OUTSHONE = 1.5  # over the imprint of a format that the model writes, for a rival to be looked at
IMPRINT_END_OF_TURN = -2.0
END_OF_TURN_MARGIN = 1.5

# Ratios between two formats' shares of the change in the weights.
STRENGTH_MARGIN = 1.05  # of share times imprint, over a format with other markers
NEAR_LEAD = 1.15  # how far a card can lift a format
PREAMBLE_SHARE = 1.08  # with a preamble, over the same with none

# The most that a control's share may be, over the format's own, by its kind and whether it changes the reply's
# header. A changed word must weaken a format. Any added token explains a little, so longer controls get room.
CONTROL_LIMITS = {
    ("word", True): 0.98,
    ("word", False): 1.1,
    ("shorter", True): 1.02,
    ("shorter", False): 1.05,
    ("longer", True): 1.07,
    ("longer", False): 1.15,
}
ENDING_CONTROL = 1.1  # for the imprint of a header's last token, with other blank space after it
SINGLE_TOKEN_LEAD = 1.5  # and for that of a header that is one token, over other words in its place
REPLY_WORD_SHARE = 0.5  # what that word must explain beyond the best other, as a share and not a ratio
USER_WORD_CONTROLS = 0.98  # for their mean: no loss falls near the user's header, so its imprint is faint
CONTROL_WITH_CARD = 1.2
