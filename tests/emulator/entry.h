// Gives a kernel the entry points that Python calls. Included after the kernel's text.
#pragma once

namespace machine {

// A parameter's type as a letter of Python's `struct`.
template <class T> constexpr char FORMAT = sizeof(T) == 8 ? 'q' : sizeof(T) == 4 ? 'i' : '?';
template <class T> constexpr char FORMAT<T*> = 'P';
template <> constexpr char FORMAT<float> = 'f';
template <> constexpr char FORMAT<double> = 'd';

template <int... POSITION> struct Positions {};

// Each argument lies at the start of its own 8-byte slot.
template <class... Parameter, int... POSITION>
void call(void (*kernel)(Parameter...), long long* slots, Positions<POSITION...>) {
  kernel(*reinterpret_cast<Parameter*>(slots + POSITION)...);
}
template <class... Parameter> void call(void (*kernel)(Parameter...), long long* slots) {
  call(kernel, slots, Positions<__integer_pack(int(sizeof...(Parameter)))...>{});
}
template <class... Parameter> const char* formats(void (*)(Parameter...)) {
  static const char letters[] = {FORMAT<Parameter>..., 0};
  return letters;
}

}  // namespace machine

#pragma GCC visibility push(default)
extern "C" void emulated_thread(long long* slots) { machine::call(EMULATED_KERNEL, slots); }
extern "C" const char* emulated_formats() { return machine::formats(EMULATED_KERNEL); }
#pragma GCC visibility pop
