"""A run finds its checkpoint by a digest of its recipe and examples, so that is a stored format."""

import pytest

from recurra import tasks
from recurra.training.run import _digest

CONLLU = "# text = a dog\n1\ta\t_\tDET\t_\t_\t_\t_\t_\t_\n2\tdog\t_\tNOUN\t_\t_\t_\t_\t_\t_\n\n"
GRAPH = '{"graph": {"y": 1}, "nodes": [{"id": 0}], "edges": [{"source": 0, "target": 0}]}\n'
FILES = {
    "tag": CONLLU,
    "classify": "text,label\na,b\nc,d\n",
    "classify_series": "series,label,a\n" + "".join(f"1,x,{n / 4}\n" for n in range(1100)),
    "forecast": "a,b\n1,\n" + "".join(f"{n},{n / 4}\n" for n in range(1100)),
    "generate": "a b\n",
    "translate": "one a\tein b\ntwo c\tzwei d\n",
    "tree": "(1 (2 a) (3 b))\n",
    "graph": GRAPH,
}
# As the first release computes them.
RELEASED_DIGESTS = {
    "tag": "641d480235621de0",
    "classify": "d515fb6b76bfc7a8",
    "classify_series": "1cd27756f804b1b7",
    "forecast": "0d48396193dd4cc1",
    "generate": "a6161cbe87ebcafb",
    "translate": "9806e208fe3f06c6",
    "tree": "8b5569c7e7669cd7",
    "graph": "de23da096b3d222d",
}


@pytest.mark.parametrize("name", FILES)
def test_a_run_has_the_digest_that_the_first_release_gave_it(tmp_path, name):
    (path := tmp_path / "train.txt").write_text(FILES[name])
    task = tasks.get(name)
    recipe = task.recipe_class()
    examples = task.read_examples(str(path), recipe, training=True)
    assert _digest([recipe.model_dump(), examples]) == RELEASED_DIGESTS[name]
