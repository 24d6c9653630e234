"""Readers of labeled data: texts with classes, questions with answers, and tagged or parsed sentences.

Each example has a `source_location` such as `PATH, line N` for error messages, and a `content` that is hashed to assign
it to a holdout split. The values of its other fields feed the data fingerprint that fine-tuning runs store, so changing
what a reader puts in them prevents existing runs from resuming.
"""
