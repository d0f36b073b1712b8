# What electron-builder's script needs of the StdUtils plugin.
!include FileFunc.nsh

!macro testParameter OUT NAME
  ${GetParameters} ${OUT}
  ClearErrors
  ${GetOptions} ${OUT} "--${NAME}" ${OUT}
  StrCpy ${OUT} "true"
  IfErrors 0 +2
  StrCpy ${OUT} "false"
!macroend

!macro getAllParameters OUT TRUNCATE
  System::Call 'kernel32::GetCommandLine() t .s'
  Pop ${OUT}
!macroend

!macro getParentPath OUT FILE
  ${GetParent} "${FILE}" ${OUT}
!macroend

!macro execShellAsUser OUT FILE VERB WORDS
  ExecShell "${VERB}" "${FILE}" "${WORDS}"
!macroend

!define StdUtils.TestParameter "!insertmacro testParameter"
!define StdUtils.GetAllParameters "!insertmacro getAllParameters"
!define StdUtils.GetParentPath "!insertmacro getParentPath"
!define StdUtils.ExecShellAsUser "!insertmacro execShellAsUser"
