"""llama.cpp's server as a peer, on a GGUF of a dense Llama or Granite model with a byte-level BPE tokenizer."""

import json
import subprocess
from contextlib import contextmanager

import gguf
import httpx2
import torch

from tests.support.servers import free_port, wait_for


def _tensors(network):
    """Under the names of a Llama."""
    config = network.config
    for name, stored in network.named_parameters():
        weight = stored.detach().float().clone()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, not halves
            half = (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) // 2
            weight = weight.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        if "shared_mlp.input_linear" in name:
            names = [name.replace("shared_mlp.input_linear", f"mlp.{part}_proj") for part in ("gate", "up")]
            yield from zip(names, weight.chunk(2), strict=True)
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def write_gguf(model, path, template=None, quantization=gguf.GGMLQuantizationType.F32):
    config, tokenizer = model.network.config, model.vocabulary.tokenizer
    is_granite = config.model_type.startswith("granite")
    writer = gguf.GGUFWriter(path, "granite" if is_granite else "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if is_granite:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx" if is_granite else "smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    kinds = {token: 3 if added.special else 4 for token, added in tokenizer.added_tokens_decoder.items()}
    writer.add_token_types([kinds.get(token, 1) for token in range(len(tokenizer))])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if template:
        writer.add_chat_template(template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in _tensors(model.network):
        kind = quantization if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.contiguous().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(program, path, slots):
    """Yields its address, with torch's number of threads."""
    port, threads = free_port(), torch.get_num_threads()
    options = ["-m", path, "--jinja", "--port", port, "-t", threads, "-c", 2048 * slots, "-np", slots]
    server = subprocess.Popen([program, *map(str, options)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def is_ready():
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx2.TransportError:
            return False

    try:
        wait_for(is_ready)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()
