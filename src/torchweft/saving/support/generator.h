// The Mersenne Twister, working in place on the bytes of `torch.Generator.get_state()`.
enum { WORDS = 624, SHIFT = 397 };

typedef struct {
    uint64_t first_seed;
    int32_t left, is_seeded;  // `left` is one more than the number of unread words
    uint64_t next, words[WORDS];
} Generator;

static int is_generator(const Generator *g) {
    return g->left >= 1 && g->next <= WORDS && g->next + g->left <= WORDS + 1;
}

static uint32_t draw_word(Generator *g) {
    if (--g->left == 0) {
        for (int n = 0; n < WORDS; n++) {
            uint32_t joined = (g->words[n] & 0x80000000) | (g->words[(n + 1) % WORDS] & 0x7fffffff);
            g->words[n] = g->words[(n + SHIFT) % WORDS] ^ joined >> 1 ^ (joined & 1) * 0x9908b0df;
        }
        g->left = WORDS;
        g->next = 0;
    }
    uint32_t word = g->words[g->next++];
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680;
    word ^= word << 15 & 0xefc60000;
    return word ^ word >> 18;
}

// As `torch.randint(1 << 62, ())` does.
static int64_t draw_seed(Generator *g) {
    uint64_t high = draw_word(g), low = draw_word(g);
    return (high << 32 | low) % ((uint64_t)1 << 62);
}
