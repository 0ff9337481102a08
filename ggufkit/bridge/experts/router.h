/* Guessing a layer's experts before its router runs.
 *
 * A block changes the residual stream only a little, so the next layer's router picks nearly the same experts from
 * this layer's input as it will from its own. The router is found in the graph, as the product that the expert ids
 * derive from, so nothing here knows an architecture. The guess is made on a Q8_0 copy of it in the bridge's own
 * memory. That adds no node to the graph, and works with a router that lies on a GPU.
 */
#pragma once

#include "picks.h"
#include "product.h"

typedef struct router router;

/* Returns the memory that the copy of a router takes. */
uint64_t router_size(uint32_t width, uint32_t experts);

/* Returns the input of the router that `ids` derive from, or NULL if no router chooses them. */
tensor *router_input(const tensor *ids, uint32_t experts);

/* Copies the router that `ids` derive from. Returns NULL if there is none, or it cannot be read. The caller frees
 * the copy. */
router *copy_router(const tensor *ids, uint32_t experts);

/* Writes a guess for each expert that the router would pick, or nearly, for any token of `input`, and returns their
 * number. `used` is the number of experts that a token picks. */
uint32_t apply_router(const router *r, workspace *w, const tensor *input, uint32_t used, ec_guess *guesses);
