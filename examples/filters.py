"""Functions that recipe.yaml names."""


def is_one_turn(record):
    return sum(message["role"] == "assistant" for message in record["messages"]) == 1
