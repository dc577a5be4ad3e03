# Writes every file under TEMPLATES into the C source OUTPUT, as the table that jit/templates.h declares.
file(GLOB_RECURSE names RELATIVE ${TEMPLATES} ${TEMPLATES}/*.cu ${TEMPLATES}/*.cuh ${TEMPLATES}/*.h)

set(index 0)
foreach(name IN LISTS names)
  # file(READ) drops carriage returns, so a checkout with CRLF line ends has the same keys.
  file(READ ${TEMPLATES}/${name} text)
  string(HEX "${text}" bytes)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND arrays "static const unsigned char file${index}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${name}\", (const char *)file${index}, 0},\n")
  math(EXPR index "${index} + 1")
endforeach()

file(WRITE ${OUTPUT} "#include \"jit/templates.h\"\n${arrays}km_template km_templates[] = {\n${rows}    {0}};\n")
