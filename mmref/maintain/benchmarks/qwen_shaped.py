"""Writes a Qwen2.5-VL with random weights: the real head sizes, windows and M-RoPE, at a size that a CPU can run."""

import sys

import torch
import transformers as tf

from mmref.maintain.evidence.tiny_qwen import TEMPLATE, TOKENS
from mmref.maintain.testbed.server import SMOLVLM


def write(folder: str) -> None:
    vocabulary = tf.AutoTokenizer.from_pretrained(SMOLVLM).backend_tokenizer
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
        "bos_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision = {"depth": 8, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 1024}
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()}
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"fullatt_block_indexes": [7]}, **ids)
    torch.manual_seed(0)
    tf.Qwen2_5_VLForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 1024 * 28 * 28})
    processor = tf.Qwen2_5_VLProcessor(images, tokenizer, tf.Qwen2VLVideoProcessor(), chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    images.save_pretrained(folder)


if __name__ == "__main__":
    write(sys.argv[1])
