// The C++ API. What it offers keeps compiling in later versions, but for the headers marked as internal.
#pragma once

#include "kilnrt/base/error.h"
#include "kilnrt/base/hooks.h"
#include "kilnrt/convert/registry.h"
#include "kilnrt/generate/generator.h"
#include "kilnrt/network/builder.h"
#include "kilnrt/program/read.h"
#include "kilnrt/runtime/describe.h"
#include "kilnrt/runtime/engine.h"
#include "kilnrt/runtime/file.h"
