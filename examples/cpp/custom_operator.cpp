// Builds an engine from a model that uses an operator of its own, demo::scaled_square(x, scale).
//
//     custom_operator MODEL.pt2 OUTPUT.kiln
#include <kilnrt/kilnrt.h>

#include <iostream>

using namespace kilnrt;

Datum scaled_square(const Call& call) {
  const Value x = call.tensor("x");
  return x * x * call.real("scale");
}

int main(int argc, char** argv) try {
  require(argc == 3, "usage: custom_operator MODEL.pt2 OUTPUT.kiln");
  register_converter({"demo::scaled_square", scaled_square});
  // The file holds layers, not operators, so it loads where the converter is unknown.
  save(*load(argv[1]), argv[2]);
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
