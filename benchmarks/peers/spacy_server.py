"""Serves spaCy's tagger with FastAPI and uvicorn on the port given. Runs in spaCy's environment.

It has that stack's quickest settings: uvloop, httptools, no access log, a handler that runs on the
event loop, and a response that skips FastAPI's encoder.
"""

import sys

import spacy
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

tagger = spacy.load(
    "en_core_web_sm", exclude=["parser", "senter", "attribute_ruler", "lemmatizer", "ner"]
)
app = FastAPI()


class Sentence(BaseModel):
    text: str


@app.post("/predict")
async def predict(sentence: Sentence):
    tokens = [
        {"text": one.text, "start": one.idx, "end": one.idx + len(one), "label": one.tag_}
        for one in tagger(sentence.text)
    ]
    return JSONResponse({"results": [{"tokens": tokens}]})


port = int(sys.argv[1])
uvicorn.run(app, port=port, loop="uvloop", http="httptools", access_log=False, log_level="warning")
