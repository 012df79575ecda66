// Whether some hundreds of Python objects are still the ones that they were. Python itself takes
// longer over that than a small model takes to train. The caller holds the GIL, and hands in the
// interpreter's functions, so no header of Python's is needed.
#include <stdint.h>

typedef void *Object;

// In the order of the table in identity.py.
typedef struct {
    intptr_t (*size)(Object);
    Object (*dict_entry)(Object, Object);  // borrowed
    Object (*attribute)(Object, Object), (*item)(Object, Object);
    Object (*iterator)(Object), (*next)(Object);
    void (*release)(Object), (*clear_error)(void);
    int (*error_is)(Object);
    Object exception;  // The class.
} Python;

enum { SIZE, DICT_ENTRY, ATTRIBUTE, ITEM, MEMBERS };

// For MEMBERS, `expected` is the address of as many objects as a SIZE before it has checked.
typedef struct {
    intptr_t kind;
    Object holder, key, expected;
} Check;

static Object released(const Python *python, Object object) {
    python->release(object);
    return object;
}

static int has_members(const Python *python, Object container, const Object *expected) {
    Object iterator = python->iterator(container), member = 0;
    while (iterator && (member = released(python, python->next(iterator))) && member == *expected)
        expected++;
    return released(python, iterator) && !member;
}

static int holds(const Python *python, const Check *check) {
    Object holder = check->holder, key = check->key, expected = check->expected;
    switch (check->kind) {
    case SIZE: return python->size(holder) == (intptr_t)expected;
    case DICT_ENTRY: return python->dict_entry(holder, key) == expected;
    case ATTRIBUTE: return released(python, python->attribute(holder, key)) == expected;
    case ITEM: return released(python, python->item(holder, key)) == expected;
    default: return has_members(python, holder, expected);
    }
}

int weft_all_hold(const Python *python, const Check *checks, int count) {
    int n = 0;
    while (n < count && holds(python, &checks[n])) n++;
    // A tensor is hashed in Python, where Ctrl-C may arrive. That must reach the caller.
    if (python->error_is(python->exception)) return python->clear_error(), 0;
    return n == count;
}
