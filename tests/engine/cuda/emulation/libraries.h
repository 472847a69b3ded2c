// Compiled once and included first, since reading these takes longer than most kernels do.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>
