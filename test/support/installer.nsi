# Calls our include's macros in the order of electron-builder's template, whose plugins can't be
# had everywhere. It is 64-bit, so that wine64 runs it, and it neither writes nor deletes the app.
Target amd64-unicode
OutFile "${OUTPUT}"
Name Stagecoach
RequestExecutionLevel user
SilentInstall silent
SilentUnInstall silent
InstallDir "${LAYOUT}"

!include "${INCLUDE}"

!define APP_64
!define APP_EXECUTABLE_FILENAME "Stagecoach.exe"
!define APP_INSTALLER_STORE_FILE "stagecoach-updater\installer.exe"
LangString appRunning 1033 "Stagecoach is running."

!macro _hasFlag LEFT FLAG TRUE FALSE
  ${GetParameters} $R9
  ClearErrors
  ${GetOptions} $R9 "--${FLAG}" $R9
  IfErrors `${FALSE}` `${TRUE}`
!macroend
!define isUpdated `"" hasFlag updated`
!define isDeleteAppData `"" hasFlag delete-app-data`

Function .onInit
  !insertmacro customInit
FunctionEnd

Section
  !insertmacro customCheckAppRunning
  WriteUninstaller "$EXEDIR\uninstall.exe"
  !insertmacro customInstall
SectionEnd

Section Uninstall
  !insertmacro customCheckAppRunning
  !insertmacro customUnInstall
SectionEnd
