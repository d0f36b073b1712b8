"""The text tasks on published models, twice: by the libraries that define them, and through the official clients.

record FOLDER   writes the libraries' answers to FOLDER/answers.json
ask URL         prints a server's answers to the same questions
"""

import json
import sys
from pathlib import Path

ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"

STORY = (
    "😀 Ångström's friend Zoë Kowalczyk-Brandt left São Paulo for Reykjavík, where 東京 Electric "
    "and the United Nations had opened an office. "
)
LONG = " ".join(f"On day {day}, Wolfgang Oberhauser flew from Nairobi to Ulaanbaatar." for day in range(32))
TEXTS = [
    "The ferry leaves at noon.",
    "A ferry departs at twelve.",
    "I hated every minute of it.",
    "  What a wonderful, moving film!\n",
    "Ferries cross the strait twice an hour in summer, and once in winter.",
    "Bread needs flour, water, salt and time, and not much else at all.",
    STORY,
    LONG,
]
QUERY = "When does the boat go?"
STRATEGIES = ["none", "simple", "first", "average", "max"]


def entities(found):
    return [
        [one.get("entity_group") or one["entity"], one["word"], one["start"], one["end"], float(one["score"])]
        for one in found
    ]


def record():
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import pipeline

    vectors = [SentenceTransformer(name).encode(TEXTS).tolist() for name in ENCODERS]
    ranked = [[one["corpus_id"], float(one["score"])] for one in CrossEncoder(RANKER).rank(QUERY, TEXTS)]
    classify = pipeline("text-classification", CLASSIFIER, top_k=None, truncation=True)
    tag = pipeline("token-classification", TAGGER)
    return {
        "vectors": vectors,
        "vectors_by_openai": vectors[0],
        "ranked": ranked,
        "labels": [[[one["label"], one["score"]] for one in labels] for labels in classify(TEXTS)],
        "entities": [entities(tag(STORY, aggregation_strategy=strategy)) for strategy in STRATEGIES],
        "long_entities": entities(tag(LONG, aggregation_strategy="simple", stride=128)),
    }


def ask(url):
    import cohere
    from huggingface_hub import InferenceClient
    from openai import OpenAI

    def client(model):
        return InferenceClient(model=f"{url}/v1/tasks/{model}", api_key="unused")

    by_openai = OpenAI(base_url=f"{url}/v1", api_key="unused").embeddings.create(model=ENCODERS[0], input=TEXTS)
    ranked = cohere.ClientV2(api_key="unused", base_url=url).rerank(model=RANKER, query=QUERY, documents=TEXTS)
    tag = client(TAGGER).token_classification
    return {
        "vectors": [client(name).feature_extraction(TEXTS).tolist() for name in ENCODERS],
        "vectors_by_openai": [one.embedding for one in by_openai.data],
        "ranked": [[one.index, one.relevance_score] for one in ranked.results],
        "labels": [[[one.label, one.score] for one in client(CLASSIFIER).text_classification(text)] for text in TEXTS],
        "entities": [entities(tag(STORY, aggregation_strategy=strategy)) for strategy in STRATEGIES],
        "long_entities": entities(tag(LONG)),
    }


if sys.argv[1] == "record":
    folder = Path(sys.argv[2])
    folder.mkdir(parents=True)
    (folder / "answers.json").write_text(json.dumps(record()))
else:
    print(json.dumps(ask(sys.argv[2])))
