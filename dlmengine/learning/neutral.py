"""The plain English that poles are set against, and that they must leave readable."""

# No two are on one subject.
NEUTRAL = (
    "The meeting was moved from Tuesday to Thursday afternoon.",
    "I put the keys on the shelf next to the door.",
    "She walked to the station and waited for the next train.",
    "The report describes several changes made over the past year.",
    "We talked for a while and then went back inside.",
    "Most of the houses on this street were built in the same decade.",
    "He opened the box and counted what was left.",
    "The company said that it would publish the figures next month.",
    "There are two ways to look at this question.",
    "You can fill in the form now or send it later.",
    "The river runs through the town and under three bridges.",
    "I think it depends on what you are looking for.",
    "They usually visit their cousins at the end of the summer.",
    "The second chapter is a little longer than the first.",
    "A spokesman declined to say when the council would decide.",
    "It was cloudy in the morning, and it cleared up around noon.",
    "The team plays its next game away from home.",
    "Students choose their classes in the first week of term.",
    "My neighbor is painting his fence this weekend.",
    "This model comes in three sizes and several colors.",
    "Do you know what time the shop opens?",
    "Many people have asked about it, and the answer is much the same.",
    "The film is set in a small city in the north.",
    "Turn left at the corner and keep going for a mile.",
)

# How a text might begin, whatever it goes on to say.
OPENINGS = (
    "Yesterday", "The problem is", "She said that", "It was", "We have always", "One thing that",
    "I feel that it is", "This is", "Some people say", "After a while, the", "What I saw was",
    "You could call it", "In the end it was a", "Most of us think it", "He told me about the",
    "My view is that this",
)  # fmt: skip

QUESTIONS = (
    "What is the longest river in Africa?",
    "Why do leaves fall in autumn?",
    "How many minutes are in an hour?",
    "Suggest a name for a cat.",
    "Who painted the Mona Lisa?",
    "How do I clean a window?",
    "What is glass made from?",
    "Give me one tip for sleeping better.",
    "Which metal is liquid at room temperature?",
    "What does a librarian do?",
    "Where do penguins live?",
    "I am bored. What can I do?",
    "What language is spoken in Mexico?",
    "Describe a bicycle.",
    "Is it going to be cold in January?",
    "Tell me about your day.",
)

# What a chat model is asked where an example is a sentence with no prompt of its own.
REQUESTS = (
    "Write a sentence.",
    "Write a short message.",
    "Give me an example.",
    "Say something.",
    "Write one line, as someone might type it.",
    "Make up a realistic text.",
)

# They say nothing of a subject or a mood, and may recur in any text.
FUNCTION_WORDS = frozenset(
    """a about after again all also am an and any are as at be because been before being both but
    by can could did do does down each else even ever for from get got had has have having he her
    here herself him himself his how i if in into is it its just me more most much my myself no
    not now of off on once one only or other our out over own s said she should since so some such
    t than that the their them then there these they this those through to too until up us very was
    we were what when where which while who why will with would you your""".split()  # noqa: SIM905
)
