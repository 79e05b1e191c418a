"""The prompts that `bench` uses when it is given none. Each asks for a long answer, so that there is work to time."""

from ...prompts import Example

_LIBRARY = """The town library will close for six weeks from the first Monday in March while its roof is replaced. \
The council had hoped to keep the ground floor open, but surveyors found that rain had weakened two beams above the \
reading room. During the closure a van will bring reserved books to the market square on Tuesdays and Saturdays, and \
no fines will be charged on loans that fall due. The children's story hour moves to the swimming pool's cafe. The \
work is paid for by a regional grant, which also covers solar panels that should halve the building's electricity \
bill. The head librarian said that the local history collection has already been taken to a dry store, where it can \
be seen by appointment."""

_OUTAGE = """On Thursday morning customers could not pay in our online shop for 47 minutes. A certificate on the \
payment gateway had expired overnight. The job that renews it had been failing for three weeks, but its warnings \
went to the mailbox of an engineer who had left the company. The engineer on call first suspected the previous \
evening's release and rolled it back, which cost twenty minutes. Once the certificate was renewed by hand, payments \
recovered at once. About 900 orders failed, and two thirds of those customers came back the same day. The team will \
send all warnings to a shared channel, check every certificate daily, and add the gateway's own error messages to \
the main dashboard."""

_MERGE = '''def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge the intervals that overlap, and return the result in order.

    >>> merge_intervals([(5, 7), (1, 3), (2, 4)])
    [(1, 4), (5, 7)]
    """
'''

_TEXTS = {
    "chat": [
        "I have just moved to a city where I know nobody. Suggest some ways to make friends, and say why each works.",
        "Explain to a curious twelve-year-old why the sea is salty although the rivers that feed it are not.",
    ],
    "maths": [
        "A bakery packs 14 rolls in a bag and 6 bags in a crate. It bakes 1,050 rolls and sells full crates for 21 "
        "dollars each. How much does it take, and how many rolls are left over? Work step by step.",
        "A cyclist rides 36 km uphill at 12 km/h and returns by the same road at 36 km/h. What is her average speed "
        "over the whole trip? Show your working.",
    ],
    "code": [
        f"Complete this Python function.\n\n{_MERGE}",
        "Write a Python class for a queue of fixed capacity, with push, pop and peek methods and docstrings.",
    ],
    "summary": [
        f"Summarise this notice in one paragraph.\n\n{_LIBRARY}",
        f"Summarise this report: what happened, why, and what will change.\n\n{_OUTAGE}",
    ],
}

EXAMPLES = [
    Example([{"role": "user", "content": text}], category=category, origin=f"the built-in {category} prompt")
    for category, texts in _TEXTS.items()
    for text in texts
]
