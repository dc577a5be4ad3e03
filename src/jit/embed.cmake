# Writes every file under TEMPLATES into the C source OUTPUT, as the table that jit/templates.h declares.

# The text without its comments, and with one space for each line break. It knows nothing of strings, so no string
# in a template may look like the start of a comment, which tests/unit/unit.c checks.
function(strip_comments text result)
  string(ASCII 1 gap) # where a comment or a continued line was
  string(REPLACE "\\\n" "${gap}" text "\n${text}\n")
  string(REGEX REPLACE "//[^\n]*|/\\*[^*]*\\*+([^*/][^*]*\\*+)*/" "${gap}" text "${text}")
  string(REGEX REPLACE "\n[ ${gap}]*(#[^\n]*)" "\n\\1\n<end of directive>" text "${text}")
  string(REGEX REPLACE " *[${gap}\n][ ${gap}\n]*" " " text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE names RELATIVE ${TEMPLATES} ${TEMPLATES}/*.cu ${TEMPLATES}/*.cuh ${TEMPLATES}/*.h)

set(index 0)
foreach(name IN LISTS names)
  # file(READ) drops carriage returns, so a checkout with CRLF line ends has the same keys.
  file(READ ${TEMPLATES}/${name} text)
  strip_comments("${text}" code)
  string(SHA256 digest "${code}")
  string(HEX "${text}" bytes)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND arrays "static const unsigned char file${index}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${name}\", (const char *)file${index}, \"${digest}\"},\n")
  math(EXPR index "${index} + 1")
endforeach()

file(WRITE ${OUTPUT}
  "#include \"jit/templates.h\"\n${arrays}const km_template km_templates[] = {\n${rows}    {0}};\n")
