// Included in every C++ file of the manylinux wheel. That platform's libstdc++ lacks this
// constructor, which libtorch's headers call, so the programs carry their own copy.
#include <sstream>

template std::ostringstream::basic_ostringstream();
