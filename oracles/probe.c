/* Runs token ids through llama.cpp and dumps what it computed, unrounded.
 *
 *   probe -i TOKENS -o PREFIX -m MODEL [-m MODEL]... [options]
 *
 * TOKENS holds int32 ids. All models are loaded first, then run in turn; model N leaves float32
 * logits in PREFIX.N.logits. The KV cache is F32 and flash attention is off.
 *
 *   -b N     tokens per step (512)         -t N   threads (2)
 *   -s N     deal the tokens to N parallel sequences
 *   -l MODE  llama.cpp's --load-mode       -z     read the table lazily, whatever its size
 *   -r       also write the table's row ids to PREFIX.N.rows
 *   -q       keep no logits; print wall and CPU seconds and bytes read after loading, as JSON
 *   -w       first run one token and forget it, so that start-up reads are over
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "ggml-backend.h"
#include "llama.h"

enum { MAX_MODELS = 8 };

static void fail(const char *what) {
    fprintf(stderr, "probe: %s\n", what);
    exit(1);
}

static FILE *create(const char *prefix, int model, const char *suffix) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%d.%s", prefix, model, suffix);
    FILE *file = fopen(path, "wb");
    if (!file) fail("cannot write the output");
    return file;
}

static bool save_row_ids(struct ggml_tensor *node, bool ask, void *file) {
    if (ask)
        return node->op == GGML_OP_GET_ROWS &&
               !strcmp(node->src[0]->name, "per_layer_token_embd.weight");
    fwrite(node->src[1]->data, 1, ggml_nbytes(node->src[1]), file);
    return true;
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static long long bytes_read(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_inblock * 512LL;
}

int main(int argc, char **argv) {
    const char *input = "", *prefix = "", *paths[MAX_MODELS];
    int n_models = 0, step = 512, threads = 2, sequences = 1, rows = 0, quiet = 0, warm = 0;
    struct llama_model_params load = llama_model_default_params();
    for (int option; (option = getopt(argc, argv, "i:o:m:b:t:s:l:zrqw")) != -1;) {
        if (option == 'i') input = optarg;
        else if (option == 'o') prefix = optarg;
        else if (option == 'm' && n_models < MAX_MODELS) paths[n_models++] = optarg;
        else if (option == 'b') step = atoi(optarg);
        else if (option == 't') threads = atoi(optarg);
        else if (option == 's') sequences = atoi(optarg);
        else if (option == 'l') load.load_mode = llama_load_mode_from_str(optarg);
        else if (option == 'z') load.lazy_mode = LLAMA_LAZY_MODE_ON;
        else if (option == 'r') rows = 1;
        else if (option == 'q') quiet = 1;
        else if (option == 'w') warm = 1;
        else fail("bad usage");
    }

    static llama_token tokens[1 << 20];
    FILE *file = fopen(input, "rb");
    if (!file) fail("cannot read the tokens");
    const int n_tokens = fread(tokens, sizeof *tokens, sizeof tokens / sizeof *tokens, file);
    fclose(file);

    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model *models[MAX_MODELS];
    for (int m = 0; m < n_models; m++)
        if (!(models[m] = llama_model_load_from_file(paths[m], load))) fail("a model did not load");

    for (int m = 0; m < n_models; m++) {
        struct llama_context_params params = llama_context_default_params();
        params.n_ctx = (n_tokens + 256) * sequences;
        params.n_batch = params.n_ubatch = step > sequences ? step : sequences;
        params.n_seq_max = sequences;
        params.n_threads = params.n_threads_batch = threads;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        params.type_k = params.type_v = GGML_TYPE_F32;
        if (rows) {
            params.cb_eval = save_row_ids;
            params.cb_eval_user_data = create(prefix, m, "rows");
        }
        struct llama_context *context = llama_init_from_model(models[m], params);
        if (!context) fail("no context");
        const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(models[m]));
        FILE *out = quiet ? NULL : create(prefix, m, "logits");
        struct llama_batch batch = llama_batch_init(step, 0, 1);
        if (warm) {
            if (llama_decode(context, llama_batch_get_one(tokens, 1))) fail("decoding failed");
            llama_synchronize(context);
            llama_memory_clear(llama_get_memory(context), true);
        }
        const long long read_before = bytes_read(), began = ggml_time_us();
        const clock_t busy_before = clock();
        for (int start = 0; start < n_tokens; start += step) {
            batch.n_tokens = n_tokens - start < step ? n_tokens - start : step;
            for (int i = 0; i < batch.n_tokens; i++) {
                batch.token[i] = tokens[start + i];
                batch.pos[i] = (start + i) / sequences;
                batch.n_seq_id[i] = 1;
                batch.seq_id[i][0] = (start + i) % sequences;
                batch.logits[i] = !quiet || i == batch.n_tokens - 1;
            }
            if (llama_decode(context, batch)) fail("decoding failed");
            for (int i = 0; out && i < batch.n_tokens; i++)
                fwrite(llama_get_logits_ith(context, i), sizeof(float), n_vocab, out);
        }
        llama_synchronize(context);
        if (quiet)
            printf("{\"seconds\": %f, \"busy\": %f, \"bytes_read\": %lld}\n",
                   (ggml_time_us() - began) / 1e6, (double)(clock() - busy_before) / CLOCKS_PER_SEC,
                   bytes_read() - read_before);
        llama_batch_free(batch);
        llama_free(context);
    }
    for (int m = 0; m < n_models; m++) llama_model_free(models[m]);
    return 0;
}
