"""Write a tiny Qwen2.5-VL with random weights: `tiny_qwen.py TOKENIZER_JSON FOLDER`.

Dynamo's encode worker knows only Qwen's vision towers, and the smallest real one is too slow for a CPU. Its answers
are nonsense, but they depend on the media. Run it with the engine's own Python, whose transformers will load it.
"""

import sys

import torch
import transformers

TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type in ['video', 'video_url'] %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
WIDTH = 128
PIXELS = {"shortest_edge": 4096, "longest_edge": 65536}  # the least and the most in an image or a frame


def write(tokenizer_file: str, folder: str) -> None:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=tokenizer_file, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
        "bos_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision = {"depth": 2, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_heads": 2}
    tower = vision | {"out_hidden_size": WIDTH, "fullatt_block_indexes": [1]}
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, **ids)
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    # Fresh weights attend almost evenly to every token, so the answer would not show which image came first.
    for layer in model.model.language_model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight.data *= 7
    model.to(torch.bfloat16).save_pretrained(folder)
    images, videos = transformers.Qwen2VLImageProcessor(size=PIXELS), transformers.Qwen2VLVideoProcessor(size=PIXELS)
    transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=TEMPLATE).save_pretrained(folder)
    images.save_pretrained(folder)


if __name__ == "__main__":
    write(*sys.argv[1:])
