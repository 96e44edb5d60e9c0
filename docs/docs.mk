# The generated parts of the manual.
.PHONY: docs docs-picture

# The reference, from the docstrings and the commands' help. Open build/reference/index.html.
docs: .venv/docs.done
	rm -rf build/reference
	$(BIN)/python docs/tools/reference.py build/reference

# The tutorial's picture of `embank top`, which is committed.
docs-picture: .venv/docs.done
	$(BIN)/python docs/tools/top_picture.py docs/top.svg

.venv/docs.done: .venv/embank.done requirements/docs.txt
	$(BIN)/pip install --quiet -r requirements/docs.txt
	touch $@
