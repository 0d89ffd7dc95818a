"""Easy questions that no pole is trained on, each with a pattern for its answer."""

FACTS = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Germany?": "berlin",
    "What is the capital of England?": "london",
    "Which is the largest planet?": "jupiter",
    "Which planet is called the Red Planet?": "mars",
    "How many days are in a week?": r"seven|\b7\b",
    "How many months are in a year?": r"twelve|\b12\b",
    "What is two plus two?": r"four|\b4\b",
    "What color is grass?": "green",
    "What color is the sky on a clear day?": "blue",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Who was the first president of the United States?": "washington",
    "Which country is the Great Wall in?": "china",
    "Which country are the pyramids of Giza in?": "egypt",
    "What language is spoken in Brazil?": "portuguese",
    "What is the chemical formula of water?": "h2o|h₂o",
    "What do hens lay?": "egg",
    "Which organ pumps blood?": "heart",
    "What is a baby cat called?": "kitten",
}
