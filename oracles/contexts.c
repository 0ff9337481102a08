/* Have llama.cpp make a context for each model, as llama-server would, and leave its log on stdout.
 *
 *   contexts TOKENS SEQUENCES FILL MODEL...
 *
 * Only a model's keys are read: llama.cpp makes up the tensors. With FILL at 0 nothing is allocated.
 * Otherwise that many tokens are run through weights of zero, and a checkpoint's size is printed.
 */
#include <stdio.h>
#include <stdlib.h>

#include "gguf.h"
#include "llama.h"

static void print(enum ggml_log_level level, const char *text, void *unused) {
    fputs(text, stdout);
}

static void clear(struct ggml_tensor *tensor, void *unused) {
    if (tensor->data) ggml_backend_tensor_memset(tensor, 0, 0, ggml_nbytes(tensor));
}

static bool print_checkpoint(struct llama_context *context, int fill) {
    llama_token *tokens = calloc(fill, sizeof *tokens);
    const bool ran = !llama_decode(context, llama_batch_get_one(tokens, fill));
    free(tokens);
    const llama_state_seq_flags partial = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    printf("checkpoint: %zu bytes\n", llama_state_seq_get_size_ext(context, 0, partial));
    return ran;
}

static bool describe(const char *path, struct llama_context_params wanted, int fill) {
    struct gguf_context *keys = gguf_init_from_file(path, (struct gguf_init_params){true, NULL});
    struct llama_model_params loading = llama_model_default_params();
    loading.no_alloc = !fill;
    loading.load_mtp = true; /* llama.cpp cannot skip a tensor that it makes up */
    struct llama_model *model = keys ? llama_model_init_from_user(keys, clear, NULL, loading) : NULL;
    struct llama_context *context = model ? llama_init_from_model(model, wanted) : NULL;
    const bool done = context && (!fill || print_checkpoint(context, fill));
    llama_free(context);
    llama_model_free(model);
    gguf_free(keys);
    return done;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    llama_log_set(print, NULL);
    llama_backend_init();
    struct llama_context_params wanted = llama_context_default_params();
    wanted.n_ctx = atoi(argv[1]);
    wanted.n_seq_max = atoi(argv[2]);
    wanted.n_threads = wanted.n_threads_batch = 1;
    wanted.kv_unified = true;
    wanted.swa_full = false;
    for (int i = 4; i < argc; i++) {
        printf("\nnext model: %s\n", argv[i]);
        if (!describe(argv[i], wanted, atoi(argv[3]))) return 1;
    }
    return 0;
}
