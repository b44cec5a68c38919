# Builds against the libtorch of the torch that exported the bundle. Python only finds its folder.
PYTHON ?= python
TORCH ?= $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
CXXFLAGS ?= -O2

score: score.cpp
	$(CXX) -std=c++20 $(CXXFLAGS) -isystem "$(TORCH)/include" $< -o $@ \
		-L"$(TORCH)/lib" -Wl,-rpath,"$(TORCH)/lib" -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10
