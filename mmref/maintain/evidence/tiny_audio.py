"""Write a tiny Qwen2-Audio with random weights: `tiny_audio.py TOKENIZER_JSON FOLDER`.

Like the real checkpoint, its tokenizer has a chat template that takes a message's content for a string.
"""

import sys

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT_ONLY = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "<|im_start|>assistant\n"
)


def write(tokenizer_file: str, folder: str) -> None:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=tokenizer_file, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEXT_ONLY
    )
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], special_tokens=True)
    text = {"model_type": "qwen2", "vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 256}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
    audio = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 128}
    placeholder = tokenizer.convert_tokens_to_ids("<|AUDIO|>")
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=placeholder)
    torch.manual_seed(0)
    transformers.Qwen2AudioForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    # transformers doubles a prefix as it saves. The engines want the published checkpoint's names.
    file = f"{folder}/model.safetensors"
    save_file({key.replace(".model.model.", ".model."): each.clone() for key, each in load_file(file).items()}, file)
    # In a file of its own, the template would be the processor's too.
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    transformers.WhisperFeatureExtractor(feature_size=128).save_pretrained(folder)


if __name__ == "__main__":
    write(*sys.argv[1:])
