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
 *   -n       llama.cpp's --no-repack       -a FILE  apply this LoRA
 *   -c       run two contexts at once; the second reads the tokens backwards, into PREFIX.N.twin
 *   -u       load each model in its turn, and free it before the next; print what is then held
 *   -e N     llama.cpp's --n-cpu-moe       -d HOST:PORT  offload to this RPC server
 *   -q       keep no logits; print wall and CPU seconds and bytes read after loading, as JSON
 *   -v       with -q, still compute every token's logits, as a step of slots or of drafts does
 *   -w       first run one token and forget it, so that start-up reads are over
 *   -k N     leave the first N tokens out of those figures
 *   -p N     wait N seconds before the first token, as a server does
 *   -x FILE  load this backend and no other, as a build that has its backends linked in does
 *
 * On Windows, -q and -u do not work. With OLDER defined it lacks -l, -z and -d, and so builds
 * against build 9222, or without RPC.
 */
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifndef _WIN32
#include <sys/resource.h>
#endif

#include "ggml-backend.h"
#include "llama.h"
#ifndef OLDER
#include "ggml-rpc.h"
#endif

enum { MAX_MODELS = 8, MAX_TOKENS = 1 << 20 };

static const char *prefix = "", *lora;
static int step = 512, threads = 2, sequences = 1, rows, quiet, every, warm, skipped, idle, n_tokens;
static long long launched;

typedef struct {
    struct llama_model *model;
    struct llama_adapter_lora *adapter;
    int number;
    const llama_token *tokens;
    const char *suffix;
} job;

static void fail(const char *what) {
    fprintf(stderr, "probe: %s\n", what);
    exit(1);
}

static FILE *create(int model, const char *suffix) {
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
#ifdef _WIN32
    return 0;
#else
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_inblock * 512LL;
#endif
}

static long long status_bytes(const char *field) {
    char line[256];
    long long kib = 0;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field))) kib = atoll(line + strlen(field));
    fclose(file);
    return kib << 10;
}

static int entries_in(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static struct llama_context *new_context(const job *j) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = (n_tokens + 256) * sequences;
    params.n_batch = params.n_ubatch = step > sequences ? step : sequences;
    params.n_seq_max = sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = GGML_TYPE_F32;
    if (rows) {
        params.cb_eval = save_row_ids;
        params.cb_eval_user_data = create(j->number, "rows");
    }
    struct llama_context *context = llama_init_from_model(j->model, params);
    if (!context) fail("no context");
    struct llama_adapter_lora *adapter = j->adapter;
    if (adapter) llama_set_adapters_lora(context, &adapter, 1, (float[]){1});
    return context;
}

static void *run(void *argument) {
    const job *j = argument;
    struct llama_context *context = new_context(j);
    const int n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(j->model));
    FILE *out = quiet ? NULL : create(j->number, j->suffix);
    struct llama_batch batch = llama_batch_init(step, 0, 1);
    if (warm) {
        if (llama_decode(context, llama_batch_get_one((llama_token *)j->tokens, 1))) fail("decoding failed");
        llama_synchronize(context);
        llama_memory_clear(llama_get_memory(context), true);
    }
    const long long loaded = ggml_time_us();
    sleep(idle);
    long long read_before = 0, began = 0;
    clock_t busy_before = 0;
    for (int start = 0; start < n_tokens; start += step) {
        if (start <= skipped) read_before = bytes_read(), began = ggml_time_us(), busy_before = clock();
        batch.n_tokens = n_tokens - start < step ? n_tokens - start : step;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = j->tokens[start + i];
            batch.pos[i] = (start + i) / sequences;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = (start + i) % sequences;
            batch.logits[i] = !quiet || every || i == batch.n_tokens - 1;
        }
        if (llama_decode(context, batch)) fail("decoding failed");
        llama_synchronize(context);
        for (int i = 0; out && i < batch.n_tokens; i++)
            fwrite(llama_get_logits_ith(context, i), sizeof(float), n_vocab, out);
    }
    if (quiet)
        printf("{\"seconds\": %f, \"busy\": %f, \"bytes_read\": %lld, \"loading\": %f, \"private\": %lld}\n",
               (ggml_time_us() - began) / 1e6, (double)(clock() - busy_before) / CLOCKS_PER_SEC,
               bytes_read() - read_before, (loaded - launched) / 1e6, status_bytes("RssAnon:"));
    if (out) fclose(out);
    llama_batch_free(batch);
    llama_free(context);
    return NULL;
}

static void offload(struct llama_model_params *load, const char *server, int cpu_layers) {
    static struct llama_model_tensor_buft_override overrides[256];
    static char patterns[255][64];
    for (int i = 0; i < cpu_layers; i++) {
        snprintf(patterns[i], sizeof patterns[i], "blk\\.%d\\.ffn_.*_exps", i);
        overrides[i] = (struct llama_model_tensor_buft_override){patterns[i], ggml_backend_cpu_buffer_type()};
    }
    load->tensor_buft_overrides = overrides, load->n_gpu_layers = 999;
#ifndef OLDER
    if (!server) return;
    static ggml_backend_dev_t devices[2];
    ggml_backend_reg_t remote = ggml_backend_rpc_add_server(server);
    if (!remote) fail("no RPC server");
    ggml_backend_register(remote);
    devices[0] = ggml_backend_reg_dev_get(remote, 0);
    load->devices = devices;
#endif
}

int main(int argc, char **argv) {
    ggml_time_init();
    launched = ggml_time_us();
    const char *input = "", *paths[MAX_MODELS], *server = NULL;
    int n_models = 0, twin = 0, in_turn = 0, cpu_layers = 0;
    struct llama_model_params load = llama_model_default_params();
    for (int option; (option = getopt(argc, argv, "i:o:m:b:t:s:l:a:d:e:k:p:x:zrqvwncu")) != -1;) {
        if (option == 'i') input = optarg;
        else if (option == 'o') prefix = optarg;
        else if (option == 'm' && n_models < MAX_MODELS) paths[n_models++] = optarg;
        else if (option == 'b') step = atoi(optarg);
        else if (option == 't') threads = atoi(optarg);
        else if (option == 's') sequences = atoi(optarg);
#ifndef OLDER
        else if (option == 'l') load.load_mode = llama_load_mode_from_str(optarg);
        else if (option == 'z') load.lazy_mode = LLAMA_LAZY_MODE_ON;
        else if (option == 'd') server = optarg;
#endif
        else if (option == 'e') cpu_layers = atoi(optarg);
        else if (option == 'a') lora = optarg;
        else if (option == 'k') skipped = atoi(optarg);
        else if (option == 'p') idle = atoi(optarg);
        else if (option == 'x') ggml_backend_load(optarg);
        else if (option == 'n') load.use_extra_bufts = false;
        else if (option == 'r') rows = 1;
        else if (option == 'q') quiet = 1;
        else if (option == 'v') every = 1;
        else if (option == 'w') warm = 1;
        else if (option == 'c') twin = 1;
        else if (option == 'u') in_turn = 1;
        else fail("bad usage");
    }

    static llama_token tokens[MAX_TOKENS], backwards[MAX_TOKENS];
    FILE *file = fopen(input, "rb");
    if (!file) fail("cannot read the tokens");
    n_tokens = fread(tokens, sizeof *tokens, MAX_TOKENS, file);
    fclose(file);
    for (int i = 0; i < n_tokens; i++) backwards[i] = tokens[n_tokens - 1 - i];

    llama_log_set(log_errors, NULL);
    llama_backend_init();
    if (server || cpu_layers) offload(&load, server, cpu_layers);
    struct llama_model *models[MAX_MODELS];
    for (int m = 0, loaded = 0; m < n_models; m++) {
        for (; loaded < (in_turn ? m + 1 : n_models); loaded++)
            if (!(models[loaded] = llama_model_load_from_file(paths[loaded], load))) fail("a model did not load");
        job first = {models[m], lora ? llama_adapter_lora_init(models[m], lora) : NULL, m, tokens, "logits"};
        if (lora && !first.adapter) fail("the LoRA did not load");
        job second = {models[m], first.adapter, m, backwards, "twin"};
        pthread_t other;
        if (twin) pthread_create(&other, NULL, run, &second);
        run(&first);
        if (twin) pthread_join(other, NULL);
        if (!in_turn) continue;
        llama_model_free(models[m]);
        printf("{\"held\": %lld, \"files\": %d, \"threads\": %d}\n", status_bytes("RssAnon:"),
               entries_in("/proc/self/fd"), entries_in("/proc/self/task"));
    }
    for (int m = 0; !in_turn && m < n_models; m++) llama_model_free(models[m]);
    return 0;
}
