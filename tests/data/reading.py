from pathlib import Path

from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings


def load(path, task=None, **settings):
    return load_corpus(DataSettings(path=path, **settings), task)


def table(*labels, text="row"):
    rows = (f'{text} {number},"{label}"\n' for number, label in enumerate(labels))
    return "text,label\n" + "".join(rows)


def inputs(rows):
    return [value for block in rows.blocks() for _, value in block]


def contents(corpus):
    labels = [corpus.task.classes[number] for number in corpus.train.labels]
    return list(zip(inputs(corpus.train), labels, strict=True))


def unused(corpus):
    return {Path(entry.name).name: entry.reason for entry in corpus.provenance.unused}
