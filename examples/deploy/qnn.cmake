# qnn_add_model(NAME MODEL [OPTION...])
#
# Makes NAME a library that holds the model and gives its users NAME.h. It is built again whenever
# the model changes. The options go to `qnn build`:
#
#   qnn_add_model(kws kws.tflite --triple thumbv7em-none-eabihf --reference tflite-micro)
#   target_link_libraries(firmware PRIVATE kws)

# Set QNN_COMMAND to a list such as "python;-m;qnn" if `qnn` is not on the path.
if(NOT QNN_COMMAND)
  find_program(QNN_COMMAND qnn REQUIRED NO_CMAKE_FIND_ROOT_PATH)
endif()

function(qnn_add_model name model)
  get_filename_component(model "${model}" ABSOLUTE)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/qnn-models/${name}")
  add_custom_command(
    OUTPUT "${folder}/${name}.o" "${folder}/${name}.h" "${folder}/main.c"
    COMMAND ${QNN_COMMAND} build "${model}" -o "${folder}" --name "${name}" ${ARGN}
    DEPENDS "${model}"
    COMMENT "Compiling ${model}"
    VERBATIM)
  add_library(${name} STATIC "${folder}/${name}.o" "${folder}/${name}.h")
  set_source_files_properties("${folder}/${name}.o" PROPERTIES EXTERNAL_OBJECT TRUE)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE C)
  target_include_directories(${name} INTERFACE "${folder}")
endfunction()
