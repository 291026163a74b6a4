/* llama_logits MODEL.gguf ID... writes llama.cpp's logits for each id to stdout, as raw floats. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    ggml_backend_load_all();
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params options = llama_context_default_params();
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32; /* its usual cache rounds to float16 */
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context) return 1;
    int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int k = 2; k < count; k++) {
        llama_token id = atoi(words[k]);
        if (llama_decode(context, llama_batch_get_one(&id, 1))) return 1;
        fwrite(llama_get_logits_ith(context, -1), sizeof(float), vocab, stdout);
    }
    return 0;
}
