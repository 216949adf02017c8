# The shapes of the shipped recipes' models, so that they plan offline and without access to gated repositories.
# Training always uses the model's own config.json.
HuggingFaceTB/SmolLM2-135M: &smollm
  {model_type: llama, dtype: bfloat16, vocab_size: 49152, hidden_size: 576, intermediate_size: 1536,
   num_hidden_layers: 30, num_attention_heads: 9, num_key_value_heads: 3, max_position_embeddings: 8192,
   tie_word_embeddings: true}
HuggingFaceTB/SmolLM2-135M-Instruct: *smollm
meta-llama/Llama-2-7b-hf:
  {model_type: llama, dtype: float16, vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008,
   num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 32, max_position_embeddings: 4096}
meta-llama/Llama-3.1-8B-Instruct:
  {model_type: llama, dtype: bfloat16, vocab_size: 128256, hidden_size: 4096, intermediate_size: 14336,
   num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072,
   rope_parameters: &llama3 {rope_type: llama3, rope_theta: 500000.0, factor: 8.0, low_freq_factor: 1.0,
                             high_freq_factor: 4.0, original_max_position_embeddings: 8192}}
meta-llama/Llama-3.2-1B: &llama1b
  {model_type: llama, dtype: bfloat16, vocab_size: 128256, hidden_size: 2048, intermediate_size: 8192,
   num_hidden_layers: 16, num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072,
   tie_word_embeddings: true, rope_parameters: {<<: *llama3, factor: 32.0}}
meta-llama/Llama-3.2-1B-Instruct: *llama1b
meta-llama/Llama-3.1-70B-Instruct:
  {model_type: llama, dtype: bfloat16, vocab_size: 128256, hidden_size: 8192, intermediate_size: 28672,
   num_hidden_layers: 80, num_attention_heads: 64, num_key_value_heads: 8, max_position_embeddings: 131072,
   rope_parameters: *llama3}
google/gemma-2-2b-it:
  {model_type: gemma2, dtype: bfloat16, vocab_size: 256000, hidden_size: 2304, intermediate_size: 9216,
   num_hidden_layers: 26, num_attention_heads: 8, num_key_value_heads: 4, head_dim: 256, sliding_window: 4096,
   max_position_embeddings: 8192, attn_logit_softcapping: 50.0, final_logit_softcapping: 30.0,
   tie_word_embeddings: true}
Qwen/Qwen3-30B-A3B:
  {model_type: qwen3_moe, dtype: bfloat16, vocab_size: 151936, hidden_size: 2048, intermediate_size: 6144,
   num_hidden_layers: 48, num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, moe_intermediate_size: 768,
   num_experts: 128, num_experts_per_tok: 8, max_position_embeddings: 40960}
openai/gpt-oss-20b:
  {model_type: gpt_oss, vocab_size: 201088, hidden_size: 2880, intermediate_size: 2880, num_hidden_layers: 24,
   num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64, sliding_window: 128, num_local_experts: 32,
   num_experts_per_tok: 4, max_position_embeddings: 131072, quantization_config: {quant_method: mxfp4}}
Qwen/Qwen3-VL-8B-Instruct:
  {model_type: qwen3_vl, dtype: bfloat16,
   text_config: {vocab_size: 151936, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 36,
                 num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128, max_position_embeddings: 262144},
   vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16, out_hidden_size: 4096,
                   deepstack_visual_indexes: [8, 16, 24]}}
HuggingFaceTB/SmolVLM-256M-Instruct:
  {model_type: idefics3, dtype: bfloat16, scale_factor: 4, image_token_id: 49190, pad_token_id: 2,
   text_config: {<<: *smollm, vocab_size: 49280, tie_word_embeddings: false},
   vision_config: {hidden_size: 768, num_hidden_layers: 12, num_attention_heads: 12, image_size: 512, patch_size: 16}}
