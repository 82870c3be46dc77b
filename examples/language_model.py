"""A decoder with its KV cache as plain inputs and outputs, in the form that exports well."""

import torch
from transformers import AutoModelForCausalLM, DynamicCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """It maps tokens and each layer's keys and values to the next logits and the new cache."""

    def __init__(self, name: str = NAME) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> tuple:
        cache, seen = DynamicCache(), past[0].shape[2]
        cache.update = lambda keys, values, layer, *_, **__: grown(layer, keys, values)
        present = list(past)

        def grown(layer: int, *new: torch.Tensor) -> list[torch.Tensor]:
            for place, tensor in enumerate(new, 2 * layer):
                present[place] = torch.cat([past[place], tensor], 2)
            return present[2 * layer : 2 * layer + 2]

        positions = torch.arange(input_ids.shape[1]) + seen
        is_visible = torch.arange(seen + input_ids.shape[1]) <= positions[:, None]
        outputs = self.model(
            input_ids,
            attention_mask=is_visible[None, None],
            position_ids=positions[None],
            past_key_values=cache,
            logits_to_keep=1,
        )
        return outputs.logits, *present

    def empty_cache(self, length: int = 0) -> list[torch.Tensor]:
        config = self.model.config
        shape = (1, config.num_key_value_heads, length, config.head_dim)
        return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]

    def export_onnx(self, path: str) -> None:
        """Export it with the dynamic dimensions `tokens` and `past`."""
        cache = self.empty_cache(5)
        names = [
            f"{part}{index // 2}" for index, part in enumerate(["key", "value"] * (len(cache) // 2))
        ]
        torch.onnx.export(
            self.eval(),
            (torch.ones(1, 3, dtype=torch.int64), cache),
            path,
            input_names=["input_ids", *(f"past_{name}" for name in names)],
            output_names=["logits", *(f"present_{name}" for name in names)],
            dynamic_shapes=({1: "tokens"}, [{2: "past"}] * len(cache)),
            verbose=False,
        )
