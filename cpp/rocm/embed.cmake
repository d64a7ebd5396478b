# A script: turns ${stem}.co into ${stem}.cc, which defines rocm::${name}_image.
file(READ "${stem}.co" digits HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
file(WRITE "${stem}.cc" "#include \"rocm/runtime.h\"
alignas(4096) static const unsigned char kImage[] = {${bytes}};
const jax_attn::rocm::CodeImage jax_attn::rocm::${name}_image{kImage, sizeof(kImage)};
")
