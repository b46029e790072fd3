/* The stable C interface of KilnRT. Later versions add functions, constants and fields at the end of
 * kilnrt_options; they change nothing that is here.
 *
 * Any number of threads may use one engine at once. Text is UTF-8. Text that a function gives back
 * lasts until the same thread next calls that function. */
#ifndef KILNRT_CAPI_KILNRT_H
#define KILNRT_CAPI_KILNRT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

typedef enum kilnrt_status {
  KILNRT_OK = 0,
  KILNRT_ERROR = 1,             /* anything else, such as a missing file or too little memory */
  KILNRT_UNSUPPORTED_ERROR = 2, /* the model needs something that KilnRT cannot do exactly */
  KILNRT_INPUT_ERROR = 3,       /* a call's arguments do not fit; the engine stays usable */
  KILNRT_FORMAT_ERROR = 4,      /* a file is damaged, or is of another kind */
  KILNRT_INTERRUPTED = 5        /* the interrupt hook stopped the work; the engine stays usable */
} kilnrt_status;

/* The cause of this thread's last failure. */
const char* kilnrt_last_error(void);
const char* kilnrt_version(void);

/* --- Hooks. Each serves the whole process, runs on the thread that called KilnRT, and must not call
 * KilnRT. NULL takes one away. */

/* Is asked about ten times a second during a build or a call on the CPU, and returns nonzero to stop it. */
void kilnrt_set_interrupt_hook(int (*should_stop)(void* user), void* user);
/* Is called when a GPU has too little memory, so that a cache can give some back before one more try. */
void kilnrt_set_memory_hook(void (*release)(void* user), void* user);
/* Is asked next, for memory on that GPU which no queued work uses, aligned to 256 bytes. It returns NULL
 * if it has none. `take_back` runs on any thread, once KilnRT's work on the memory is done. */
void kilnrt_set_lender_hook(void* (*lend)(void* user, int device, size_t size),
                            void (*take_back)(void* user, void* address), void* user);
/* Gets each warning in place of the standard error stream. */
void kilnrt_set_warning_hook(void (*show)(void* user, const char* message), void* user);

/* --- Tensors */

enum {
  KILNRT_BOOL = 0,
  KILNRT_UINT8 = 1,
  KILNRT_INT8 = 2,
  KILNRT_INT16 = 3,
  KILNRT_INT32 = 4,
  KILNRT_INT64 = 5,
  KILNRT_FLOAT16 = 6,
  KILNRT_BFLOAT16 = 7,
  KILNRT_FLOAT32 = 8,
  KILNRT_FLOAT64 = 9,
  KILNRT_FLOAT8_E4M3FN = 10,
  KILNRT_FLOAT8_E5M2 = 11,
  KILNRT_UINT16 = 12,
  KILNRT_UINT32 = 13,
  KILNRT_UINT64 = 14
};

/* A GPU engine copies host memory in and out, and waits for results on the host. A page-locked input is
 * copied only when the stream gets to it. To a CPU engine the two are the same. */
enum { KILNRT_ON_HOST = 0, KILNRT_ON_DEVICE = 1 };

/* Dense and row-major. */
typedef struct kilnrt_tensor {
  void* data;
  const int64_t* shape;
  int32_t rank;
  int16_t dtype;
  int16_t location;
} kilnrt_tensor;

/* The size of the tensor's elements, all together; 0 if it is not a valid tensor. */
size_t kilnrt_tensor_bytes(const kilnrt_tensor* tensor);

/* On the host, or on any GPU with no write to it still queued. It need only live until the function that
 * takes it returns, unless that is kilnrt_program_borrow. */
typedef struct kilnrt_weight {
  const char* name;
  kilnrt_tensor tensor;
  const int64_t* strides; /* in elements; NULL for row-major */
} kilnrt_weight;

/* --- Functions for custom operators */

enum {
  KILNRT_ARGUMENT_NONE = 0,
  KILNRT_ARGUMENT_TENSOR = 1,
  KILNRT_ARGUMENT_BOOL = 2,
  KILNRT_ARGUMENT_INTEGER = 3,
  KILNRT_ARGUMENT_REAL = 4,
  KILNRT_ARGUMENT_TEXT = 5,
  KILNRT_ARGUMENT_DTYPE = 6,
  KILNRT_ARGUMENT_LIST = 7
};

typedef struct kilnrt_argument {
  int32_t kind;
  kilnrt_tensor tensor;
  int64_t integer; /* also a bool, a dtype, or the length of a list */
  double real;
  const char* text;
  const struct kilnrt_argument* items; /* of a list */
} kilnrt_argument;

/* All of it lasts only until the function returns. Later versions may add fields at the end. */
typedef struct kilnrt_invocation {
  /* In the order of the operator's schema, defaults included. The function may write only to the tensors
   * that the schema says it changes. On a GPU every tensor is aligned to 16 bytes. */
  const kilnrt_argument* arguments;
  size_t argument_count;
  /* To be filled. They have the types that the operator's fake kernel gives for these arguments. */
  const kilnrt_tensor* outputs;
  size_t output_count;
  void* stream;   /* the cudaStream_t to queue the work on */
  int32_t device; /* the GPU's number, which is current; -1 on the CPU */
} kilnrt_invocation;

/* Runs on the thread that called the engine, and must not call that engine. It returns NULL, or the cause
 * of its failure, which is copied at once. */
typedef const char* (*kilnrt_function)(void* user, const kilnrt_invocation* invocation);

/* From now on all engines on `device`, "cpu" or "cuda", call this for the operator `name`, such as
 * "mylib::scale" or "mylib::scale.overload". An engine that needs a function loads only after this. NULL
 * takes one away. */
kilnrt_status kilnrt_register_function(const char* name, const char* device, kilnrt_function function,
                                       void* user);
/* Nonzero if there is one. */
int kilnrt_has_function(const char* name, const char* device);

/* --- Engines */

typedef struct kilnrt_engine kilnrt_engine;

enum { KILNRT_DEFAULT = 0, KILNRT_YES = 1, KILNRT_NO = 2 };

/* Zero means the default everywhere: start from `kilnrt_options options = {sizeof options};`. */
typedef struct kilnrt_options {
  size_t size;
  /* "cpu", "cuda" or "cuda:N". The default is the device that an engine file was built for, if it is
   * here; otherwise the first GPU, or else the CPU. */
  const char* device;
  const char* precision;    /* "float16" or "bfloat16", for a float32 model; not for an engine file */
  int32_t tf32_matmul;      /* by default no, or as the engine file has it */
  int32_t tf32_convolution; /* by default yes, or as the engine file has it */
  int32_t thorough_tuning;  /* by default no */
  int32_t threads;          /* on the CPU; by default all that the process may use */
  /* By default no. If yes, an engine reads the weights of kilnrt_program_borrow in place where it can, so
   * they must live, unchanged, until all its handles are freed. The copies that it does make, such as
   * packed ones, serve all such engines in the process that have weights with the same values. */
  int32_t share_weights;
  /* By default all weights stay on the GPU. As for kilnrt_set_weight_budget, but so that they never have to
   * fit there. */
  const size_t* weight_budget;
} kilnrt_options;

/* Loads a .kiln file, or builds from a .pt2 file. `options` may be NULL, here and below. */
kilnrt_status kilnrt_load(const char* path, const kilnrt_options* options, kilnrt_engine** engine);
kilnrt_status kilnrt_save(const kilnrt_engine* engine, const char* path);
/* No call on this handle may be in progress. */
void kilnrt_engine_free(kilnrt_engine* engine);

/* The same, with a .kiln file's contents in memory. `write` gets them piece by piece, and returns 0 to
 * go on. */
kilnrt_status kilnrt_deserialize(const void* data, size_t size, const kilnrt_options* options,
                                 kilnrt_engine** engine);
kilnrt_status kilnrt_serialize(const kilnrt_engine* engine,
                               int (*write)(void* user, const void* data, size_t size), void* user);

/* A model's tensors, in the order of its flattened arguments and results. An integer argument n that
 * was exported as dynamic is an empty uint8 tensor of shape [n, 0]. */
size_t kilnrt_input_count(const kilnrt_engine* engine);
size_t kilnrt_output_count(const kilnrt_engine* engine);
/* Fill in dtype, rank and shape, with -1 for a size that varies. The shape lives as long as the engine. */
kilnrt_status kilnrt_input_type(const kilnrt_engine* engine, size_t index, kilnrt_tensor* type);
kilnrt_status kilnrt_output_type(const kilnrt_engine* engine, size_t index, kilnrt_tensor* type);

/* `what` is "json" (as `kilnrt inspect --json` prints), "network", "optimized", "plan" or "dot". */
kilnrt_status kilnrt_describe(const kilnrt_engine* engine, const char* what, const char** text);

/* --- Methods and sessions
 *
 * An engine has one or more methods, which share its weights, and any number of sessions, each with
 * state of its own. A kilnrt_engine is a handle on one method in one session: a new engine's is on its
 * first method. Every function takes any handle. Types and calls are the method's; state is the
 * session's, for all its methods; weights are the engine's. Free each handle, in any order. */

size_t kilnrt_method_count(const kilnrt_engine* engine);
/* NULL if there is no such method. The text lives as long as the handle. */
const char* kilnrt_method_name(const kilnrt_engine* engine, size_t index);
/* Another method, in the same session. */
kilnrt_status kilnrt_method(const kilnrt_engine* engine, const char* name, kilnrt_engine** method);
/* The same method in a new session, whose state is as kilnrt_reset_state leaves it. Calls in one session
 * that use state take turns; those in different sessions run side by side. */
kilnrt_status kilnrt_session(const kilnrt_engine* engine, kilnrt_engine** session);

/* --- Calls */

/* Gets a tensor's dtype, rank and shape, which last only until it returns, and sets its data and
 * location. Leaving data NULL fails the call, unless the tensor is empty. */
typedef void (*kilnrt_allocator)(void* user, size_t index, kilnrt_tensor* tensor);

typedef struct kilnrt_call {
  const kilnrt_tensor* inputs;
  size_t input_count;
  /* Either the outputs, if their shapes are known beforehand, or an allocator, which is asked for each
   * one. They must not overlap the inputs or one another. */
  const kilnrt_tensor* outputs;
  size_t output_count;
  kilnrt_allocator allocate;
  void* user;
  void* stream;  /* a cudaStream_t */
  uint64_t seed; /* for random operators; 0 draws a new one */
} kilnrt_call;

/* On a GPU this only queues the work, unless sizes or branches depend on data or a result is wanted on
 * the host. A bad index or a failed assertion is then reported by kilnrt_synchronize, or by the first
 * call on the stream that starts after it, which does not run. */
kilnrt_status kilnrt_run(kilnrt_engine* engine, const kilnrt_call* call);
kilnrt_status kilnrt_synchronize(kilnrt_engine* engine, void* stream);
/* Does now the tuning that the first call with these shapes would do. The tensors need no data. */
kilnrt_status kilnrt_prepare(kilnrt_engine* engine, const kilnrt_tensor* inputs, size_t count);

/* --- Weights and state */

/* Replaces weights by name, for all methods and sessions. On any error the engine stays as it was. New
 * values for state go to this session at once, and to the others when they are reset. Under
 * share_weights, a tensor that the engine shares already stays shared, and any other is copied. */
kilnrt_status kilnrt_refit(kilnrt_engine* engine, const kilnrt_weight* weights, size_t count);
/* Keeps at most this many bytes of the streamable weights on the GPU, for all methods and sessions. The
 * others are kept in page-locked host memory, and come over in each call. NULL takes the limit away. It costs
 * as much as a refit. "memory" of kilnrt_describe has "streamable" and "weight_budget". */
kilnrt_status kilnrt_set_weight_budget(kilnrt_engine* engine, const size_t* bytes);
/* Copies out the buffers that the model changes, to host memory from the allocator. They are numbered
 * as the "state" list of kilnrt_describe. */
kilnrt_status kilnrt_read_state(const kilnrt_engine* engine, kilnrt_allocator allocate, void* user);
kilnrt_status kilnrt_reset_state(kilnrt_engine* engine);

/* --- Text generation
 *
 * Any number of threads may use a generator at once, and their requests share its steps. */

typedef struct kilnrt_generator kilnrt_generator;
typedef struct kilnrt_generation kilnrt_generation;

/* Allocates a cache for an engine that Python's kilnrt.compile_generator built. The engine, the generator
 * and its generations may be freed in any order. */
kilnrt_status kilnrt_generator_create(const kilnrt_engine* engine, kilnrt_generator** generator);
void kilnrt_generator_free(kilnrt_generator* generator);

/* Start from `kilnrt_request request = {sizeof request};`. Later versions may add fields at the end. */
typedef struct kilnrt_request {
  size_t size;
  const int64_t* prompt; /* for an encoder-decoder model, the encoder's input */
  size_t prompt_length;
  const kilnrt_tensor* features; /* in its place, for an encoder that takes float32; on the host */
  int64_t max_new_tokens;
  double temperature;         /* 0 is greedy */
  int64_t top_k;              /* 0 keeps all */
  double top_p;               /* 0 keeps all, as 1 does */
  const uint64_t* seed;       /* NULL draws a new one */
  const int64_t* stop_tokens; /* NULL for the model's */
  size_t stop_token_count;
} kilnrt_request;

/* Queues a copy of the request. Steps are run by the threads that wait in kilnrt_next_token. */
kilnrt_status kilnrt_generate(kilnrt_generator* generator, const kilnrt_request* request,
                              kilnrt_generation** generation);
/* Waits for a token. It is -1 after a stop token, max_new_tokens, or the generator's max_length. */
kilnrt_status kilnrt_next_token(kilnrt_generation* generation, int64_t* token);
/* Ends the request, and frees its pages. No call on this generation may be in progress. */
void kilnrt_generation_free(kilnrt_generation* generation);
/* A JSON object with the generator's limits and counters. */
kilnrt_status kilnrt_generator_status(const kilnrt_generator* generator, const char** text);

/* --- Serving */

/* Writes a model for Triton Inference Server, whichever method the handle is on. `max_batch_size` may be NULL
 * for the default, and 0 turns batching off. `summary` is what `kilnrt build --target triton --json` prints.
 */
kilnrt_status kilnrt_write_triton(const kilnrt_engine* engine, const char* folder,
                                  const int64_t* max_batch_size, const char** summary);

/* --- Programs in memory, for bindings */

typedef struct kilnrt_program kilnrt_program;

/* `json` is an ExportedProgram as torch._export.serde writes it. Only kilnrt_build needs the weights. */
kilnrt_status kilnrt_program_read(const char* json, size_t size, const kilnrt_weight* weights, size_t count,
                                  kilnrt_program** program);
/* The same with no copy of the weights, which must live, unchanged, until the program is freed. A build
 * then takes them one at a time. */
kilnrt_status kilnrt_program_borrow(const char* json, size_t size, const kilnrt_weight* weights, size_t count,
                                    kilnrt_program** program);
void kilnrt_program_free(kilnrt_program* program);
kilnrt_status kilnrt_build(const kilnrt_program* program, const kilnrt_options* options,
                           kilnrt_engine** engine);

/* One engine with a method for each program. Weights and state of one name are held once. */
kilnrt_status kilnrt_build_methods(const char* const* names, const kilnrt_program* const* programs,
                                   size_t count, const kilnrt_options* options, kilnrt_engine** engine);
/* The "input_layouts" that the signature of the program's engine would have. */
kilnrt_status kilnrt_input_layouts(const kilnrt_program* program, const char** text);

/* Writes the program as ONNX for TensorRT's parser. `settings` is a JSON object that may have "precision",
 * "external_data", and "min", "opt" and "max", which give shapes by the names of inputs. `summary` is
 * what `kilnrt build --target onnx --json` prints. */
kilnrt_status kilnrt_write_onnx(const kilnrt_program* program, const char* path, const char* settings,
                                const char** summary);

typedef struct kilnrt_unsupported_node {
  const char *node, *target, *source, *reason;
  int32_t position;      /* among the top graph's nodes; -1 for an input or an output */
  int32_t has_converter; /* if so, the operator is known and these arguments are refused */
} kilnrt_unsupported_node;

/* Reports each node that kilnrt_build would refuse. */
kilnrt_status kilnrt_unsupported_nodes(const kilnrt_program* program,
                                       void (*report)(void* user, const kilnrt_unsupported_node* node),
                                       void* user);
/* One a line: "aten.add" stands for all its overloads, "aten.max.dim" for one. */
kilnrt_status kilnrt_supported_operators(const char** text);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
