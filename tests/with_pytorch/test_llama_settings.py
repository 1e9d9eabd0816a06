import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.examples.programs import load

llama = load("llama")
CONFIG = transformers.LlamaConfig(hidden_size=32, num_attention_heads=2).to_dict()


def test_a_rotary_scaling_that_is_added_to_a_saved_configuration_counts():
    config = CONFIG | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    found = llama.read_sizes(config).frequencies
    np.testing.assert_allclose(found, LlamaRotaryEmbedding(transformers.LlamaConfig(**config)).inv_freq, rtol=1e-6)


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(llama.Refusal, match="is_causal"):
        llama.read_sizes(CONFIG | {"is_causal": False})
