"""The behaviour level of `verify` for an embedding model: the cosine similarity between the
original's embeddings and an output's, both computed by the user's llama-server."""

from collections.abc import Mapping

import numpy as np

from ggufkit.check.behaviour import SampleText, predicted_kld
from ggufkit.check.findings import Check, Policy
from ggufkit.container.model import Model
from ggufkit.container.types import TensorType
from ggufkit.errors import Finding, ModelError
from ggufkit.kernels import Array
from ggufkit.llamacpp.tools import ToolFolder
from ggufkit.table.model import is_paged

_PASSAGE_CHARACTERS = 400
_EXACT_COSINE = 1 - 1e-6  # A GPU may add in another order from one run to the next.
# The cosine distance, 1 - cosine, grows with the same sum of squared errors as the KL divergence
# that is predicted for a language model. In e5-small-v2, all-MiniLM-L12-v2 and SmolLM2 with
# last-token pooling, it was 0.09 to 0.37 of that prediction from Q4_K_M down. The limit is all of
# it, which leaves the same threefold margin as --max-kld, and a little for rounded activations.
_LEAST_DISTANCE, _LOWEST_MIN_COSINE = 0.002, 0.5


def default_min_cosine(original: Model, new_types: Mapping[str, TensorType]) -> float:
    """Return the default of --min-cosine, which depends only on the original and the new types."""
    return max(1 - _LEAST_DISTANCE - predicted_kld(original, new_types), _LOWEST_MIN_COSINE)


class EmbeddingComparison:
    """Compares the embeddings of several outputs with those of one original.

    The constructor runs the original, and raises an error if that or the text is unusable."""

    def __init__(
        self, text: SampleText, tools: ToolFolder, min_cosine: float | None, policy: Policy
    ) -> None:
        self._text, self._tools, self._min_cosine, self._policy = text, tools, min_cosine, policy
        trained = text.original.parameters.integer("context_length", text.context)
        self._context = min(text.context, text.tokens, trained)
        self._passages: list[list[int]] = []
        self._expected = self._embed(text.original)

    def check(self, output: Model, exact: bool, new_types: Mapping[str, TensorType]) -> Check:
        try:
            pairs = zip(self._expected, self._embed(output), strict=True)
        except (ModelError, OSError) as error:
            found = [Finding("behaviour.run", str(error))]
            return self._policy.check("behaviour", "it cannot be run", found)
        cosines = np.array([_cosine(old, new) for old, new in pairs])
        mean, worst, limit, found = float(cosines.mean()), float(cosines.min()), None, []
        if exact and not worst >= _EXACT_COSINE:
            found.append(Finding("behaviour.differs", "an exact output gives other embeddings"))
        if not exact:
            default = default_min_cosine(self._text.original, new_types)
            limit = default if self._min_cosine is None else self._min_cosine
            if not mean >= limit:  # NaN fails too.
                message = f"the mean cosine similarity {mean:.4f} is under --min-cosine {limit:.4f}"
                found.append(Finding("behaviour.cosine", message))
        summary = f"cosine similarity mean {mean:.5f}, worst {worst:.5f}; {len(cosines)} passages"
        measures = {"mean_cosine": mean, "worst_cosine": worst, "min_cosine": limit}
        measures |= {"passages": len(cosines), "tokens": sum(map(len, self._passages))}
        judged = {"context": self._context, "text": self._text.name, "judge": "llama-server"}
        return self._policy.check("behaviour", summary, found, **measures, **judged)

    def _embed(self, model: Model) -> list[Array]:
        """Return each passage's embedding. The first call also has the server tokenize them."""
        # An encoder needs a whole passage in one batch.
        sizes = (word for flag in ("-c", "-b", "-ub") for word in (flag, self._context))
        texts = [] if self._passages else self._text.passages(_PASSAGE_CHARACTERS)
        with self._tools.serve(model.path, is_paged(model), "--embedding", *sizes) as post:
            for each in texts:
                if ids := post("tokenize", content=each, add_special=True)["tokens"]:
                    del ids[self._context - 2 : -1]  # The last token stays, as it may be pooled.
                    self._passages.append(ids)
                if sum(map(len, self._passages)) >= self._text.tokens:
                    break
            replies = (post("embedding", content=ids) for ids in self._passages)
            return [np.array(reply[0]["embedding"], float).ravel() for reply in replies]


@np.errstate(all="ignore")  # NaN in a damaged model should reach the report.
def _cosine(old: Array, new: Array) -> float:
    if old.shape != new.shape:  # The pooling differs.
        return np.nan
    return float(old @ new / (np.linalg.norm(old) * np.linalg.norm(new)))
