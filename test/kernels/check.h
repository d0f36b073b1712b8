// What the checks of the kernels share. main.c says how they are run.
#pragma once

#include <stdio.h>

#include "../../native/kernels.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/** The instruction sets that this processor runs. A null ends them. */
extern const InstructionSet *sets[];

/** Each draws one case, and ends the program if a set gets it wrong. */
void check_sharing(size_t number);
void check_linear(size_t number);
void check_updates(size_t number);
void check_tiled_linear(size_t number);
void check_repack(size_t number);
void check_experts(size_t number);
void check_round(size_t number);
void check_attention(size_t number);
void check_cross_attention(size_t number);
void check_convolution(size_t number);
void check_delta_rule(size_t number);
void check_shortlist(size_t number);
void check_quantize(size_t number);

// Drawn input. It is the same on every machine.

void start_case(uint64_t seed);
/** A whole number from `first` to `last`, both included. */
size_t draw(size_t first, size_t last);
bool one_in(size_t count);
/** A number between `-size` and `size`. */
float draw_float(float size);
float *draw_floats(size_t count, float size);
/** Weights of a product's format and size, perhaps with a bias. */
Matrix draw_matrix(const Linear *linear);
/** Any number of threads, of which some may come late or never. */
Threads draw_threads(void);

/** Memory that begins or ends at a page which can't be touched. It lasts until the next case. */
void *allocate(size_t bytes);
/** Filled with a number that no kernel gives, so that one that is not written shows. */
float *allocate_output(size_t count);

// Results

/** What is being checked, for the message of a failure. */
extern char description[400];
#define DESCRIBE(...) snprintf(description, sizeof description, __VA_ARGS__)

_Noreturn void fail(const char *who, const char *fault, size_t at, double found, double wanted);

/** Where the twin's number is not finite, any that is not finite will do. */
void expect_close(const InstructionSet *set, size_t at, float found, float twin, float margin);

/** NaNs count as equal, since their bits differ between architectures. */
void expect_same(const InstructionSet *set, const char *fault, const float *found,
                 const float *wanted, size_t count);

/** A hash of all results, which must be the same on every processor and system. */
extern uint64_t digest;
void add_to_digest(const float *values, size_t count);
