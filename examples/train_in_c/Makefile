# `make` saves a step with Python, then builds and runs a C program that trains with it.
# `make compare` checks that it prints the very losses that Python does.

PYTHON ?= python3

.PHONY: run compare clean

run: build/train
	build/train build/data.bin build/step/state.safetensors build/trained.safetensors

compare: build/train
	build/train build/data.bin build/step/state.safetensors build/trained.safetensors > build/c.txt
	cmp build/c.txt build/python.txt

build/train: train.c build/python.txt
	$(MAKE) -C build/step
	$(CC) $(CFLAGS) -Ibuild/step train.c build/step/build/libweft_step.a -lm -o $@

build/python.txt: save_step.py
	mkdir -p build
	$(PYTHON) save_step.py build > $@

clean:
	rm -rf build

.DELETE_ON_ERROR:
