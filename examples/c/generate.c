/* Prints the tokens that follow a prompt:  generate llm.kiln 464 3290 */
#include <kilnrt/capi/kilnrt.h>
#include <stdio.h>
#include <stdlib.h>

static void check(kilnrt_status status) {
  if (status == KILNRT_OK) return;
  fprintf(stderr, "%s\n", kilnrt_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  int64_t prompt[256];
  if (argc < 3 || argc - 2 > 256) {
    fprintf(stderr, "usage: generate FILE TOKEN...\n");
    return 2;
  }
  for (int i = 2; i < argc; ++i) prompt[i - 2] = strtoll(argv[i], NULL, 10);

  kilnrt_engine* engine;
  kilnrt_generator* generator;
  check(kilnrt_load(argv[1], NULL, &engine));
  check(kilnrt_generator_create(engine, &generator));
  kilnrt_engine_free(engine);

  kilnrt_request request = {sizeof request};
  request.prompt = prompt;
  request.prompt_length = argc - 2;
  request.max_new_tokens = 16;
  kilnrt_generation* generation;
  check(kilnrt_generate(generator, &request, &generation));
  for (int64_t token; check(kilnrt_next_token(generation, &token)), token >= 0;)
    printf("%lld ", (long long)token);
  printf("\n");

  kilnrt_generation_free(generation);
  kilnrt_generator_free(generator);
  return 0;
}
